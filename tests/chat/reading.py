"""Requests and their parsers, without a model."""

from functools import cache

from forerun import parts
from forerun.requests.options import Options
from forerun.requests.prepare import Preparer
from forerun.tokenizer.codec import Codec
from tests.chat.samples import SAMPLES, read

EOS = 258
QUESTION = {"role": "user", "content": "Go."}


class Model:
    """The tokenizer and template of a sample."""

    def __init__(self, name="json", template=None):
        self.sample = sample = SAMPLES[name]
        template = template or sample.template
        self.codec = codec = Codec(sample.tokenizer(), name, template, {})
        self._preparer = Preparer(
            codec, codec.tokenizer.get_vocab_size(), 10**6, {}, frozenset([EOS])
        )

    def request(self, messages=(QUESTION,), **options):
        return self._preparer.prepare(list(messages), Options(**options), lambda: False)

    def prompt(self, messages=(QUESTION,), **options):
        return self.codec.decode(self.request(messages, **options).prompt_ids, with_special=True)

    def ids(self, text):
        return self.codec.encode(text)

    def split(self, reply, request):
        """The reasoning, content and calls of a text or of tokens."""
        stream, found = request.open_stream(self.codec), []
        for token in self.ids(reply) if isinstance(reply, str) else reply:
            found += [] if stream.stop_string else stream.push(token)[1]
        fields = parts.fields(found + ([] if stream.stop_string else stream.flush(cut=True)[1]))
        return fields["reasoning"], fields["content"], read(fields["tool_calls"])

    def allows(self, reply, request):
        """Whether the request's grammar lets the model write this and end."""
        state = request.grammar.start()
        for token in [*self.ids(reply), EOS]:
            allowed = state.allowed(())
            if allowed is not True and (allowed is None or not allowed[token]):
                return False
            state.push(token)
        return True


shared = cache(Model)  # which keeps the grammars that it has compiled
