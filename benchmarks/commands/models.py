"""Time the example models beside their peers, check that they agree, and print the table.

A model whose weights or peers are not to be had is skipped. A run that skips nothing also writes the table into
docs/performance.md.
"""

from ..harness import contest, report
from ..harness.models import LIBRARIES, MODELS, measure


def main() -> None:
    """Run the command."""
    parser = report.command_line(__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=8, help="turns of each library, of which its best counts")
    args = parser.parse_args()

    rows = []
    for model in (MODELS[name] for name in report.selection(parser, args.models, MODELS)):
        try:
            times, difference = measure(model, args.rounds)
        except NotImplementedError as reason:
            report.progress(f"skipped {model.title}: {reason}")
            continue
        report.progress(f"{contest.lead(times):6.2f}x  {model.title}")
        rows.append(
            [model.title, *report.duration_cells(times, LIBRARIES), f"{difference:.1e}" if difference else "none"]
        )
    header = ["Model", *(report.TITLES[library] for library in LIBRARIES), "Lead", "Largest difference"]
    text = f"{report.provenance('benchmarks.commands.models')}\n\n{report.table(header, rows)}"
    print(text)
    if len(rows) == len(MODELS):
        report.publish(args.docs / "performance.md", "models", text)


if __name__ == "__main__":
    main()
