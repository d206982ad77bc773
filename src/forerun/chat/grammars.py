"""The grammars for one request's tools, schema and reasoning."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from forerun.chat.format import Format
from forerun.chat.guide import Guide
from forerun.chat.lark import Lark
from forerun.chat.stream import Reading
from forerun.chat.tools import Tools
from forerun.sampling.compiler import Compiler
from forerun.sampling.grammar import Grammar, refusal
from forerun.sampling.schema import Schema
from forerun.text.codec import Codec
from forerun.text.spelling import Speller


@dataclass(frozen=True, kw_only=True)
class Demands:
    """What a request asks of its reply."""

    tools: Tools | None
    schema: Schema | None  # of the content
    may_reason: bool
    budget: int | None  # of the reasoning, in tokens


def make_guide(
    demands: Demands,
    format: Format,
    reading: Reading,
    eos_ids: Collection[int],
    codec: Codec,
    compiler: Compiler,
    check_cancelled: Callable[[], None],
) -> Guide:
    tools, parser, syntax = demands.tools, reading.parser, reading.parser.syntax
    must_call, reasoning = bool(tools and tools.required), format.reasoning
    schema = None if must_call else demands.schema

    def compiled(rule: Callable[[Lark], str], field: str, *, usual: bool = False) -> Grammar:
        lark = Lark(parser.marks, field, usual=usual)
        try:
            source = lark.source(rule(lark))
        except RecursionError:
            raise refusal("has a schema that nests too deeply", field) from None
        # A usual grammar is a part of one that has just passed its trial.
        return compiler.compile(
            source,
            eos_ids,
            field=field,
            unenforced=lark.unenforced,
            trusted=usual or not lark.has_schema,
            check_cancelled=check_cancelled,
        )

    def one_of(lark: Lark, *, reasons: bool = False, answers: bool = False) -> str:
        """The start of a call, or of what else may come. The parser then takes over."""
        starts = [*syntax.triggers(leading=False), *syntax.triggers(leading=True)] if syntax else []
        starts += [reasoning.opens] if reasoning and reasons else []
        choices = list(map(lark.text, starts))
        if answers and schema is not None:
            headers = format.answer_headers if reading.start.blank else ()
            header = lark.either(map(lark.text, headers)) if headers else ""
            choices.append(f"{header} {lark.json(schema, lenient=False)}")
        lead = f"({lark.text(format.next_message)})?" if format.next_message else ""
        return f"{lead} {lark.gap()} {lark.either(choices)}"

    grammars = {}
    if must_call or schema is not None:
        field = "tools" if must_call else "response_format"
        grammars["after_reasoning"] = compiled(lambda lark: one_of(lark, answers=True), field)
        grammars["opening"] = compiled(
            lambda lark: one_of(lark, reasons=demands.may_reason, answers=True), field
        )
    if tools and syntax:
        parallel = tools.parallel and format.parallel
        for name, usual in (("call", False), ("usual_call", True)):
            grammars[name] = compiled(
                lambda lark: syntax.rule(lark, parallel=parallel), "tools", usual=usual
            )
        if not parallel:
            grammars["after_call"] = compiled(lambda lark: lark.gap(), "tools")
        elif "opening" in grammars:
            grammars["after_call"] = compiled(
                lambda lark: f"{lark.gap()} | {one_of(lark)}", "tools"
            )
    if reasoning and demands.budget is not None:
        grammars["closing"] = compiled(lambda lark: lark.text(reasoning.closes), "reasoning_budget")
    ends = [codec.token_id(text) for text in format.ends]
    return Guide(
        parser=parser,
        first=reading.start,
        speller=Speller(codec, codec.is_text),
        eos_ids=tuple(token for token in eos_ids if token < compiler.vocab_size),
        vocab_size=compiler.vocab_size,
        budget=demands.budget,
        end_of_turn=next((i for i in (*ends, codec.eos_id, *eos_ids) if i in eos_ids), None),
        **grammars,
    )
