def encode_chat(codec, messages, arguments):
    """The ids that transformers gives a chat, even if the template drops part of it."""
    return codec.encode(codec.template.render(messages, arguments), add_special=False)
