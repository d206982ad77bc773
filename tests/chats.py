from forerun.chat.template.renderer import template_of


def encode_chat(codec, messages, arguments):
    """The ids that transformers gives a chat, even if the template drops part of it."""
    return codec.encode(template_of(codec).render(messages, arguments), add_special=False)
