#!/usr/bin/env python3
"""Write gpt-oss-20b, Gemma 4 26B-A4B, GLM-4.7-Flash, GLM-4.5-Air, MiniMax-M2 or Flint with made-up weights.

At full size it measures speed, as the yardstick does: greedy decoding walks the chain in OUT.chain. For that, each has
Qwen2's tokenizer and at least its number of tokens, and Gemma has a head apart from its embeddings.

With --wide it measures accuracy: two layers at the real widths, one of each kind, whose logits depend on every tensor.
"""

from chain import write_chain
from families import FAMILIES
from made_up import MadeUpFile
from make_hybrid_model import add_chain, add_tokenizer, add_wide_ends, argument_parser
from qwen3_30b import import_gguf


def main() -> None:
    arguments = argument_parser(__doc__, list(FAMILIES)).parse_args()
    family = FAMILIES[arguments.model]
    file = MadeUpFile(import_gguf(arguments.source), str(arguments.out), family.architecture, seed=1)
    model = family(file, lively=arguments.wide)
    model.layers = arguments.layers or model.layers
    if arguments.wide:
        add_wide_ends(model, model.hidden, model.add_all, model.embedding_scale)
    else:
        tokens = add_tokenizer(file, arguments.source / "models/ggml-vocab-qwen2.gguf", model.vocab)
        add_chain(file, (model.vocab, model.hidden), write_chain(tokens, arguments.out), model.embedding_scale)
        model.add_all()
    file.write()


if __name__ == "__main__":
    main()
