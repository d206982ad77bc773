"""What a request's reply must look like, and how it is split into parts."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from forerun.chat.grammars import Demands, make_guide, overruns
from forerun.chat.parser import Kind, Parser, Place
from forerun.chat.stream import Reading
from forerun.chat.template.prompter import Rendered
from forerun.chat.tools import Tools
from forerun.grammar.compiler import Compiler
from forerun.grammar.constraint import Constraint, Grammar
from forerun.grammar.response_format import (
    ReplySchema,
    compile_format,
    in_openai_form,
    schema_of,
    unread_keys,
)
from forerun.requests.encoder import Encoded
from forerun.requests.options import INLINE, Options
from forerun.tokenizer.codec import Codec
from forerun.tokenizer.specials import Decoding


class Shape(NamedTuple):
    reading: Reading | None
    grammar: Constraint | None
    schema: ReplySchema | None
    banned: Sequence[int]  # tokens
    warnings: list[str]


class Shaper:
    """Safe to use from several threads."""

    def __init__(self, codec: Codec, vocab_size: int) -> None:
        self._codec = codec
        self._compiler = Compiler(codec, vocab_size)
        self._overruns = cache(partial(overruns, codec))

    def shape(
        self,
        prompt: Encoded,
        options: Options,
        tools: Tools | None,
        stop: Sequence[str],
        eos_ids: frozenset[int],
        check_cancelled: Callable[[], None],
    ) -> Shape:
        rendered, wanted = prompt.rendered, in_openai_form(options.response_format)
        schema = None if wanted is None else schema_of(wanted)
        reading = rendered and self._reading(
            prompt, rendered, options, tools, stop, schema is not None
        )
        warnings, banned = [], self._banned(rendered) if options.reasoning_effort == "none" else []
        if reading and reading.apart and options.reasoning_format in INLINE:
            warnings.append("This request's reasoning cannot be inline, so it is apart.")
        if wanted and (unread := unread_keys(wanted)):
            names = ", ".join(f"{key!a:.40}" for key in unread[:8])
            warnings.append(f"A response_format of this type does not read {names}.")

        grammar: Constraint | None = None
        of_content: Grammar | None = None
        budget = options.reasoning_budget
        if (
            rendered
            and reading
            and reading.apart
            and (tools or schema is not None or budget is not None)
        ):
            may_reason = not rendered.has_reasoned and options.reasoning_effort != "none"
            demands = Demands(
                tools=tools,
                schema=schema,
                may_reason=may_reason and reading.start.blank,
                budget=budget,
            )
            grammar = guide = make_guide(
                demands,
                rendered.format,
                reading,
                eos_ids,
                self._codec,
                self._compiler,
                self._overruns,
                check_cancelled,
            )
            of_content = guide.opening
            if guide.call and guide.call.unenforced:
                names = ", ".join(guide.call.unenforced[:8])
                warnings.append(f"tools does not enforce {names}. Validate the calls.")
        elif wanted:
            grammar = of_content = compile_format(self._compiler, wanted, eos_ids, check_cancelled)
        is_enforced = not (of_content and of_content.unenforced)
        held = None if schema is None else ReplySchema(schema, is_enforced)
        return Shape(reading, grammar, held, banned, warnings)

    def _reading(
        self,
        prompt: Encoded,
        rendered: Rendered,
        options: Options,
        tools: Tools | None,
        stop: Sequence[str],
        has_schema: bool,
    ) -> Reading | None:
        if not tools and not rendered.format.reasoning:
            return None
        parser = Parser(rendered.format, self._codec, tools, stop)
        apart = bool(
            options.reasoning_format not in INLINE
            or options.tools
            or options.reasoning_effort
            or options.reasoning_budget is not None
            or parser.has_special_tags
            or (has_schema and rendered.is_reasoning)
        )
        chat = rendered.chat
        start = Place(
            Kind.REASONING if rendered.is_reasoning else Kind.CONTENT,
            blank=not (chat.continue_final and chat.messages[-1]["content"]),
            tagged=rendered.is_reasoning or rendered.has_reasoned or rendered.tags_answer,
            decoding=Decoding(self._codec.last_text(prompt.ids) if chat.continue_final else None),
        )
        return Reading(parser, start, apart, rendered.format if rendered.writes_calls else None)

    def _banned(self, rendered: Rendered | None) -> list[int]:
        """The token that would open the reasoning, if one does nothing else."""
        tags = rendered.format.reasoning if rendered and not rendered.format.next_message else None
        starts = (tags.opens[:end] for end in range(len(tags.opens), 2, -1)) if tags else ()
        ids = (self._codec.token_id(text) for text in starts if text.endswith((">", "]")))
        return [i for i in ids if i is not None][:1]
