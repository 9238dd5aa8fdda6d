"""How far `correct` agrees with a benchmark's own marking. Usage: python scripts/check_scores.py FILE

FILE is JSONL with `model`, `text`, `options`, `expected` and the benchmark's `correct`.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from vlmdemo.evals.scoring.scorer import ScoringContext, score_answer

if __name__ == "__main__":
    runs = defaultdict(list)
    for line in map(json.loads, Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()):
        ours = score_answer(line["text"], [str(line["expected"])], ScoringContext(options=line["options"]))["correct"]
        runs[line["model"]].append((line["correct"], ours, ours == line["correct"]))
    for name, marks in runs.items():
        theirs, ours, agreed = map(fmean, zip(*marks, strict=True))
        print(f"{name}: {len(marks)} answers, benchmark {theirs:.1%}, correct {ours:.1%}, agreement {agreed:.1%}")
