"""The grammars for one request's tools, schema and reasoning."""

from collections.abc import Callable

from forerun.chat.guide import Guide
from forerun.chat.stream import Reading
from forerun.grammar.compiler import Compiler
from forerun.grammar.constraint import Grammar, refusal
from forerun.grammar.lark import Lark
from forerun.grammar.schema import Schema
from forerun.tokenizer.spelling import Speller


def make_guide(
    reading: Reading,
    compiler: Compiler,
    schema: Schema | None,
    may_reason: bool,
    budget: int | None,
) -> Guide:
    """`schema` is for the content, and `budget` is the most tokens of reasoning."""
    parser, lexicon, eos_ids = reading.parser, compiler.lexicon, compiler.eos_ids
    format, tools, syntax, codec = parser.format, parser.tools, parser.syntax, lexicon.codec
    must_call, reasoning = bool(tools and tools.required), format.reasoning
    schema = None if must_call else schema

    def compiled(rule: Callable[[Lark], str], field: str, *, usual: bool = False) -> Grammar:
        lark = Lark(parser.marks, field, usual=usual)
        try:
            source = lark.source(rule(lark))
        except RecursionError:
            raise refusal("has a schema that nests too deeply", field) from None
        # A usual grammar is a part of one that has just passed its trial.
        trusted = usual or not lark.has_schema
        return compiler.compile(source, field, lark.unenforced, trusted=trusted)

    def one_of(
        lark: Lark, *, reasons: bool = False, answers: bool = False, tagged: bool = False
    ) -> str:
        """The start of a call, or of what else may come. The parser then takes over."""
        starts = [*syntax.triggers(leading=False), *syntax.triggers(leading=True)] if syntax else []
        starts += [reasoning.opens] if reasoning and reasons else []
        choices = list(map(lark.text, starts))
        if answers and schema is not None:
            headers = format.answer_headers if reading.start.blank else ()
            header = lark.either(map(lark.text, headers)) if headers else ""
            choices.append(f"{header} {lark.json(schema, lenient=False)}")
            if tagged and reasoning and reasoning.answer:
                opens, closes = map(lark.text, reasoning.answer)
                choices.append(f"{opens} {lark.gap()} {choices[-1]} {lark.gap()} ({closes})?")
        lead = f"({lark.text(format.next_message)})?" if format.next_message else ""
        return f"{lead} {lark.gap()} {lark.either(choices)}"

    grammars = {}
    if must_call or schema is not None:
        field = "tools" if must_call else "response_format"
        grammars["after_reasoning"] = compiled(
            lambda lark: one_of(lark, answers=True, tagged=True), field
        )
        grammars["opening"] = compiled(
            lambda lark: one_of(
                lark, reasons=may_reason, answers=True, tagged=reading.start.tagged
            ),
            field,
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
    if reasoning and budget is not None:
        grammars["closing"] = compiled(lambda lark: lark.text(reasoning.closes), "reasoning_budget")
    ends = [codec.token_id(text) for text in format.ends]
    return Guide(
        parser=parser,
        first=reading.start,
        speller=Speller(codec, codec.is_text),
        eos_ids=eos_ids,
        vocab_size=lexicon.vocab_size,
        budget=budget,
        overruns=lexicon.overruns(reasoning.closes) if reasoning and "opening" in grammars else {},
        end_of_turn=next((i for i in (*ends, codec.eos_id, *eos_ids) if i in eos_ids), None),
        **grammars,
    )
