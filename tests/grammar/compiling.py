from forerun.grammar.compiler import Compiler
from forerun.grammar.lexicon import Lexicon
from forerun.grammar.response_format import compile_schema, read_format
from forerun.tokenizer.codec import Codec


def lexicon_of(tokenizer, vocab_size):
    return Lexicon(Codec(tokenizer, "model", None, {}), vocab_size)


def compile_format(lexicon, response_format, eos_ids, check_cancelled=lambda: None):
    compiler, schema = Compiler(lexicon, eos_ids, check_cancelled), read_format(response_format, [])
    return None if schema is None else compile_schema(compiler, schema)
