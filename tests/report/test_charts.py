"""Whether the charts say what is true, and can be read."""

import json
import shutil
from itertools import combinations

import pytest

from tests.report.conftest import drawn
from tests.support.paths import FIXTURES
from valuetree.report import sources
from valuetree.report.calibration import by_position, calibration_panels
from valuetree.report.training import training_panels

pytestmark = pytest.mark.xdist_group("browser")


def test_each_stage_is_marked_and_named_on_one_axis(visit, cli, tmp_path):
    ppo = [{"step": step, "goal_rate": 68, "kl": 5, "loss/policy": 0} for step in range(1, 15)]
    critic = [{"step": step, "goal_rate": 88} for step in range(15, 50)]
    (tmp_path / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ppo + critic))
    cli("report", tmp_path)
    page = visit(tmp_path / "report.html")
    note = page.inner_text(".reading")
    assert "steps 1 to 14 (PPO)" in note
    assert "its goal rate was 68%. In steps 15 to 49 (critic)" in note
    assert "need not be the policy's own" in note
    plots = list(map(drawn, page.locator(".plot").all()))
    lines = "plot => plot.data.map(line => [line.x[0], line.x.at(-1)])"
    assert [plot.evaluate(lines) for plot in plots] == [[[1, 14], [15, 49]], [[1, 14]]]
    for plot in plots:
        assert plot.evaluate("plot => plot.layout.xaxis.range") == [0.5, 49.5]
        assert plot.locator(".annotation-text").all_text_contents() == ["PPO", "critic"]
        whole = plot.locator(".nsewdrag").bounding_box()["width"]
        shaded = plot.locator(".shapelayer path").bounding_box()["width"]
        assert shaded / whole == pytest.approx(35 / 49, abs=0.01)


def test_every_releases_log_has_its_stages_and_only_like_runs_share_charts(tmp_path):
    runs = {"a": "format-1/run", "b": "format-1/run", "c": "format-2/run", "d": "format-3/proxy"}
    for name, fixture in (runs | {"e": "format-2/run"}).items():
        (tmp_path / name).mkdir()
        for file in ("metrics.jsonl", "config.yaml"):
            shutil.copy(FIXTURES / fixture / file, tmp_path / name)
    (tmp_path / "e/config.yaml").unlink()
    panels = training_panels(sources.training_logs(tmp_path, []))
    firsts = [panel.charts[0] for panel in panels]
    assert [[name["text"] for name in chart["layout"]["annotations"]] for chart in firsts] == [
        ["PPO"],
        ["PPO", "critic"],
        ["proxy", "critic"],
    ]
    assert panels[0].note.startswith("These curves are of a, b.")
    assert panels[1].note.startswith("These curves are of c, e.")


def test_each_methods_error_is_drawn_against_its_own_spread(results, visit):
    wide = by_position([[0, 1], [0, -1], [0]], [3, -3, 0])
    narrow = by_position([[0, 0], [0, 0]], [2.5, 1.5])
    errors, _ = calibration_panels({"wide": wide, "narrow": narrow}, {})
    curves = [[line["y"] for line in chart["data"]] for chart in errors.charts]
    assert curves[0] == [pytest.approx([6**0.5, 2]), pytest.approx([6**0.5, 3])]
    assert curves[1] == [pytest.approx([4.25**0.5] * 2), [0.5, 0.5]]

    section = visit(results / "report.html").locator("section:has(h2:has-text('calibration'))")
    assert "that method's own mean" in section.locator(".reading").first.inner_text()
    plots = section.locator(".small .plot").all()
    assert [drawn(plot).locator(".js-line").count() for plot in plots] == [2] * 5


def test_on_a_phone_names_and_tooltips_stay_apart_and_inside_the_kl_chart(visit, cli, tmp_path):
    points = {
        "base model": (0, 5),
        "best-of-10 by critic": (6.0, 90),
        "best-of-10 by reward": (6.1, 92),
        "steer": (6.5, 96),
        "PPO-MCTS, with a further-fitted critic": (10, 40),
        "PPO-MCTS": (20, 90),
        "guided": (20, 91),
    }
    rows = [
        {"name": name, "series": name, "file": name, "prompts": 9, "kl": kl, "goal_rate": rate}
        for name, (kl, rate) in points.items()
    ]
    (tmp_path / "results.json").write_text(json.dumps({"format_version": 1, "results": rows}))
    cli("report", tmp_path)
    page = visit(tmp_path / "report.html", phone=True)
    drawn(page.locator(".plot"))
    page.wait_for_function(
        "() => document.querySelector('.plot').layout.annotations?.[6].ax != null"
    )
    boxes = [each.bounding_box() for each in page.locator(".annotation-text").all()]
    assert len(boxes) == len(points)
    assert all(0 <= box["x"] <= 320 - box["width"] for box in boxes)
    for one, other in combinations(boxes, 2):
        assert any(
            one[start] + one[size] <= other[start] or other[start] + other[size] <= one[start]
            for start, size in (("x", "width"), ("y", "height"))
        )
    for point in page.locator(".point").all():
        point.tap(force=True)
        # Plotly draws a tooltip anew, so it is found and measured in one step.
        measure = "document.querySelector('.hovertext')?.getBoundingClientRect().toJSON()"
        tooltip = page.wait_for_function(measure).json_value()
        assert 0 <= tooltip["x"] <= 320 - tooltip["width"]
