"""Build dashboards/weir.json with Grafana's Foundation SDK.

generate.py          write the file
generate.py check    fail unless the file is current and fits Grafana's schema
"""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model

import schema
from panels import INSTANCE, SOURCE
from rows import ROWS

FILE = Path(__file__).resolve().parent / "dashboards" / "weir.json"


def variable(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .current(model.VariableOption(selected=True, text="All", value="$__all"))
    )


def build() -> str:
    source = dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    owned = f'{{__name__=~"weir_partitions|weir_history_phase", {INSTANCE}}}'
    builder = (
        dashboard.Dashboard("weir")
        .uid("weir")
        .description("Whether what weir moves from Kafka into ClickHouse is fresh, and why not.")
        .tags(["weir", "kafka", "clickhouse"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(source)
        # Other programs have process_ metrics too, so here All must stay a list.
        .with_variable(variable("instance", "weir_build_info"))
        .with_variable(variable("topic", owned).all_value(".+"))
        .with_variable(variable("table", f"weir_rows_total{{{INSTANCE}}}").all_value(".+"))
    )
    for title, panels in ROWS.items():
        builder.with_row(dashboard.Row(title))
        for panel in panels:
            builder.with_panel(panel)
    built = builder.build()
    for number, element in enumerate(built.panels or [], start=1):
        element.id_val = number
    return JSONEncoder(indent=2).encode(built) + "\n"


def check() -> None:
    text = FILE.read_text()
    faults = schema.faults(json.loads(text)) + schema.unnoticed_damage(text)
    if text != build():
        faults.append("it is not what grafana/rows.py gives. Run `make dashboard`")
    if faults:
        sys.exit("\n".join(f"{FILE.name}: {fault}" for fault in faults))


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            FILE.write_text(build())
        case ["check"]:
            check()
        case _:
            sys.exit(__doc__)
