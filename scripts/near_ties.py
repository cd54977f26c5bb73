"""How often half-precision output differs from stock's, and how close stock's two best tokens are where it does."""

import torch
from common import load_cases, parser, print_markdown

from selfspec import SelfSpecModel
from selfspec.benchmarking.variants import SHORT_NAMES, load_stock

arguments = parser(__doc__).parse_args()
packed = SelfSpecModel.from_pretrained(arguments.model, remember=False)
cases, rows = load_cases(packed, arguments), []
call = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False, "return_dict_in_generate": True}

for dtype in (torch.bfloat16, torch.float16):
    base = load_stock(arguments.model, dtype)
    stock = [base.generate(case.ids, output_logits=True, **call) for case in cases]
    for name, model in (("from_model", SelfSpecModel.from_model(base)), ("from_pretrained", packed)):
        gaps, compared = [], 0
        for case, theirs in zip(cases, stock, strict=True):
            ours = model.generate(case.ids, speculation="tree", draft_size=2, **call).sequences[0, case.ids.numel() :]
            for token, logits in zip(ours, theirs.logits, strict=False):
                compared += 1
                if token != logits.argmax():
                    unit = torch.finfo(dtype).eps * 2 ** logits.max().abs().log2().floor()
                    gaps.append(float((logits.max() - logits[0, token]) / unit))
                    break
        rows.append(
            (f"{SHORT_NAMES[dtype]}, `{name}`", f"{len(gaps)} of {len(cases)}", compared, round(max(gaps, default=0)))
        )

print_markdown(("", "answers that differ", "tokens compared", "largest gap, in last-place units"), rows)
