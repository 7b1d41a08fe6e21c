"""The kinds of panel that the dashboard is made of, and the queries that recur in it."""

from typing import TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = stat.Panel | table.Panel | timeseries.Panel
Kind = TypeVar("Kind", stat.Panel, table.Panel, timeseries.Panel)

SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
INSTANCE = 'instance=~"$instance"'
TOPIC = f'{INSTANCE}, topic=~"$topic"'
TABLE = f'{INSTANCE}, table=~"$table"'


def rate(metric: str, selector: str, by: str = "") -> str:
    grouping = f" by ({by}) " if by else ""
    return f"sum{grouping}(rate({metric}{{{selector}}}[$__rate_interval]))"


def increase(metric: str, selector: str, by: str) -> str:
    return f"sum by ({by}) (increase({metric}{{{selector}}}[$__rate_interval]))"


def quantiles(metric: str, selector: str, by: str) -> dict[str, str]:
    buckets = rate(f"{metric}_bucket", selector, f"le, {by}")
    return {f"{{{{{by}}}}} p{n}": f"histogram_quantile({n / 100}, {buckets})" for n in (50, 99)}


def query(expression: str, name: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).ref_id(name)


def described(panel: Kind, title: str, unit: str, about: str, width: int) -> Kind:
    return panel.title(title).unit(unit).description(about).datasource(SOURCE).span(width)


def figure(
    title: str, unit: str, about: str, expression: str, width: int = 4, **colours: float
) -> Panel:
    """One number, as it is now. Each of `colours` starts at its value."""
    steps = [model.Threshold(value=None, color="green" if colours else "blue")]
    steps += [model.Threshold(value=start, color=colour) for colour, start in colours.items()]
    thresholds = dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)
    return (
        described(stat.Panel(), title, unit, about, width)
        .height(4)
        .thresholds(thresholds)
        .color_mode(styles.BigValueColorMode.BACKGROUND)
        .graph_mode(styles.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(query(expression).instant())
    )


def graph(title: str, unit: str, about: str, lines: dict[str, str], width: int = 8) -> Panel:
    """`lines` has a query for each legend."""
    legend = common.VizLegendOptions().show_legend(True).placement(styles.LegendPlacement.BOTTOM)
    tooltip = common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI)
    panel = (
        described(timeseries.Panel(), title, unit, about, width)
        .height(8)
        .min(0)
        .fill_opacity(10)
        .legend(legend.display_mode(styles.LegendDisplayMode.LIST))
        .tooltip(tooltip.sort(styles.SortOrder.DESCENDING))
    )
    for name, (label, expression) in zip("ABCDEF", lines.items(), strict=False):
        panel.with_target(query(expression, name).legend_format(label).range())
    return panel


def listing(
    title: str, unit: str, about: str, expression: str, value: str | None = None, width: int = 8
) -> Panel:
    """A row for each series as it is now. `value` heads its value, which is otherwise hidden."""
    columns = {
        "excludeByName": {"Time": True, "Value": value is None},
        "renameByName": {"Value": value or ""},
    }
    return (
        described(table.Panel(), title, unit, about, width)
        .height(8)
        .no_value("None")
        .with_target(query(expression).instant().format(PromQueryFormat.TABLE))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=columns))
    )
