from forerun.chat.messages import clean_messages
from forerun.chat.template.renderer import template_of


def encode_chat(codec, messages, arguments):
    """The ids that transformers gives a chat, even if the template drops part of it."""
    text = template_of(codec).render(clean_messages(messages), arguments or {})
    return codec.encode(text)
