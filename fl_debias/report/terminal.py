"""A run's closing table and verdict."""

import io

from rich.console import Console

from fl_debias.base.console import plain_console, print_table
from fl_debias.folders.run import RunFolder
from fl_debias.report.summary import summarise
from fl_debias.report.tables import results_table
from fl_debias.report.verdict import verdict


def print_summary(console: Console, folder: RunFolder) -> None:
    summary = summarise(folder, folder.summary()["status"])
    print_table(console, results_table(summary))
    for sentence in (*verdict(summary), *summary["warnings"]):
        console.print(sentence)
    console.print(f"Report: {folder.report_file}")


def summary_text(folder: RunFolder) -> str:
    text = io.StringIO()
    print_summary(plain_console(file=text), folder)
    return text.getvalue()
