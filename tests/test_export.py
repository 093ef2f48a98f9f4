import json
import os
import re
import subprocess
import warnings
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pypdf
import pytest
import seaborn as sns
from helpers import METHODS
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats

from hidekit import HidekitError, figures, probes
from hidekit.figures.style import VENUES
from hidekit.runs.config import configure
from hidekit.study import Study

NAMES = ["a_b & 50% $x$", "=1+1", "_under", "<b>bold"]


def svg_texts(file):
    return ["".join(e.itertext()) for e in ElementTree.parse(file).findall(".//{*}text")]


def assert_clear_margins(file):
    ink = np.asarray(Image.open(file).convert("L")) < 200
    assert ink.any()
    assert not ink[[0, -1]].any()
    assert not ink[:, [0, -1]].any()


@pytest.mark.parametrize(
    ("options", "inches"),
    [({}, 5.5), ({"venue": "icml"}, 3.25), ({"venue": "cvpr", "full_width": True}, 6.875)],
)
def test_a_displayed_figure_exports_whole_at_the_venues_width(trained, options, inches):
    plot = trained.plot()
    plot._repr_png_()
    pdf, svg, png, csv, records = figures.export(plot, "paper/fig.v2.pdf", **options)
    assert png.name == "fig.v2.png"
    (page,) = pypdf.PdfReader(pdf).pages
    assert page.mediabox.width / 72 == pytest.approx(inches, abs=0.01)
    assert Image.open(png).width / 300 == pytest.approx(inches, abs=0.01)
    assert_clear_margins(png)
    for font in page["/Resources"]["/Font"].values():
        assert "/FontFile2" in font.get_object()["/DescendantFonts"][0]["/FontDescriptor"]
    assert "data:font/ttf" in svg.read_text()
    assert "demo scale" in " ".join(svg_texts(svg))
    assert pd.read_csv(csv)["accuracy"].tolist()[-3:] == pytest.approx(trained.accuracy[-1], 1e-5)
    (record,) = json.loads(records.read_text())
    assert (record["id"], record["config"]["data"]) == (trained.folder.name, "images")
    assert tuple(plot.get_size_inches()) == (5.5, 2.4)


def test_a_figure_of_ones_own_exports_uncropped_after_pyplot_closed_it(trained):
    frame = figures.accuracy_frame({"mine": trained})
    figure, ax = plt.subplots()
    figures.accuracy_curve(frame, ax)
    ax.legend(["a legend outside"], loc="upper left", bbox_to_anchor=(1, 1))
    plt.close(figure)
    files = figures.export(figure, "mine", venue="icml", data=frame, runs=trained)
    assert len(files) == 5
    assert Image.open("mine.png").width / 300 == pytest.approx(3.25, abs=0.01)
    assert_clear_margins("mine.png")
    with pytest.raises(HidekitError, match="neurips, iclr"):
        figures.export(figure, "mine", venue="nips")


def test_awkward_names_stay_text_in_plots_and_csv(trained):
    plots = {
        "variant": figures.comparison(dict.fromkeys(NAMES, trained)),
        "class": figures.embedding_plot(probes.embeddings(trained, None), trained),
    }
    for column, plot in plots.items():
        figures.export(plot, column)
        assert set(NAMES) <= set(svg_texts(f"{column}.svg"))
        assert {NAMES[0], "'=1+1"} <= set(pd.read_csv(f"{column}.csv")[column])
    image = 12 * trained.classes.index(NAMES[0])
    figures.export(figures.inspection_plot(probes.inspect_image(trained, image)), "image")
    assert any(text.startswith(NAMES[0]) for text in svg_texts("image.svg"))


def test_a_method_keeps_its_colour_whatever_it_is_drawn_with(trained):
    def colours(*names):
        (ax,) = figures.comparison(dict.fromkeys(names, trained)).axes
        return {line.get_label(): line.get_color() for line in ax.lines}

    first, second = colours("hide", "ncm", "mine"), colours("mine", "lda", "hide")
    assert (first["hide"], first["mine"]) == (second["hide"], second["mine"])
    assert first["hide"] == trained.plot().axes[0].lines[0].get_color() != first["ncm"]


def test_a_table_has_mean_deviation_and_the_best_in_bold():
    results = {"Run": [NAMES[0]] * 2 + [NAMES[1], NAMES[3]], "FAA": [70, 74, 60, None]}
    paper = pd.DataFrame({"Paper": [99.0]}, index=[NAMES[3]])
    table = figures.Table(pd.DataFrame(results | {"FFM": [9, 9, 2, 5]}), beside=paper)
    tex, markdown, csv = (file.read_text() for file in figures.export(table, "table"))
    assert re.findall(r"\\(\w+)rule", tex) == ["top", "mid", "bottom"]
    assert r"a\_b \& 50\% \$x\$ & \textbf{72.00 $\pm$ 2.83} & 9.00 $\pm$ 0.00 & -- \\" in tex
    assert "| =1+1 | 60.00 | **2.00** | – |" in markdown
    assert r"| \<b\>bold | not run | 5.00 | 99.00 |" in markdown
    assert "'=1+1,60,,1," in csv
    assert "<td>&lt;b&gt;bold</td>" in table._repr_html_()


def test_with_two_labels_the_best_is_marked_within_each_group():
    rows = pd.DataFrame({"Backbone": list("aabb"), "Method": list("xyxy"), "FAA": [1, 2, 4, None]})
    lines = figures.Table(rows, labels=2).markdown().splitlines()[2:]
    cells = ["a | x | 1.00", "a | y | **2.00**", "b | x | **4.00**"]
    assert lines == [*(f"| {cell} |" for cell in cells), "", "Not run: y (b)."]


def test_a_table_leaves_out_what_was_not_run_and_prints_its_note():
    rows = pd.DataFrame({"Method": ["x", "y"], "FAA": [1, None], "CUB FAA": None})
    tex = figures.export(figures.Table(rows, note="Two epochs."), "table")[0].read_text()
    assert "not run" not in tex
    (line,) = (line for line in tex.splitlines() if "Two epochs. Not run: y, CUB FAA." in line)
    assert "%" not in line
    with pytest.raises(HidekitError, match="no results"):
        figures.export(figures.Table(rows[1:]), "empty")


def test_a_method_that_stores_images_is_marked(trained):
    runs = [trained.record | {"stores_images": True}, trained.vary(method="ncm")]
    table = figures.Table(pd.DataFrame({"Method": ["z", "a"], "FAA": [2, 1]}), runs=runs)
    assert table.cells["Method"].tolist() == ["z †", "a"]
    assert "† Stores images of earlier tasks: HiDe-Prompt." in table.markdown()
    assert "HiDe-Prompt (stores images)" in figures.methods_plot(runs).data["method"].tolist()


def test_a_data_frame_exports_as_a_table():
    name = "a/long/folder/" * 5 + "photo_1.jpg"
    _, markdown, csv = figures.export(pd.DataFrame({"path": [name], "confidence": [0.5]}), "labels")
    assert name.replace("_", r"\_") in markdown.read_text()
    assert pd.read_csv(csv).to_dict("list") == {"path": [name], "confidence": [0.5]}


def marks(ax, marker):
    lines = [line for line in ax.lines if line.get_marker() == marker and len(line.get_xdata())]
    names = [label.get_text() for label in ax.figure.axes[0].get_yticklabels()]
    return {names[int(line.get_ydata()[0])]: line.get_xdata()[0] for line in lines}


def test_a_difference_plot_marks_zero_the_paper_and_dependence_on_the_batch():
    columns = ["variant", "difference", "low", "high", "paper", "depends_on_batch"]
    rows = [("Ensemble", -0.4, -0.9, 0.1, 2.8, False), ("Voting", 6.0, 4.0, 8.0, None, True)]
    plot = figures.difference_plot(pd.DataFrame(rows, columns=columns))
    (ax,) = plot.axes
    assert marks(ax, "o") == {"Ensemble": -0.4}
    assert marks(ax, "X") == {"Voting": 6.0}
    assert marks(ax, "D") == {"Ensemble": 2.8}
    lines = [list(line.get_xdata()) for line in ax.lines if line.get_marker() == "None"]
    assert lines == [[-0.9, 0.1], [4, 8], [0, 0]]
    assert [text.get_text() for text in ax.texts] == ["\N{MINUS SIGN}0.4", "+6.0"]
    assert list(plot.entries) == ["Each image alone", "Depends on the test batch", "Paper"]


def test_an_estimate_covers_the_test_images_and_the_seeds():
    def estimate(values, images):
        runs = [{"config": {}, "faa": value, "n_test": images} for value in values]
        return figures.estimates(pd.DataFrame({"variant": "x", "run": runs}), by=["variant"])

    exact = stats.binomtest(1600, 2000).proportion_ci(method="wilson")
    low, high = estimate([80.0], 2000).loc[0, ["low", "high"]]
    assert (low, high) == pytest.approx((100 * exact.low, 100 * exact.high), abs=0.1)
    seeds = stats.ttest_1samp([78, 80, 83], 0).confidence_interval()
    low, high = estimate([78.0, 80.0, 83.0], 10**9).loc[0, ["low", "high"]]
    assert (low, high) == pytest.approx(tuple(seeds), abs=0.01)


def test_an_export_is_the_same_under_any_theme(trained):
    def exported():
        with figures.paper_style():
            ax = sns.lineplot(x=[1, 2], y=[3, 4])
        plots = figures.finish(ax), figures.methods_plot(trained)
        return [figures.export(plot, "theme")[2].read_bytes() for plot in plots]

    plain = exported()
    with plt.style.context("dark_background"):
        sns.set_theme(context="talk", color_codes=False, style="darkgrid")
        plt.style.use("dark_background")
        assert exported() == plain


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (("true", "inferred"), ("True task", "Inferred task (% of row)")),
        (("true class", "predicted class"), ("True class", "Predicted class (% of row)")),
    ],
)
def test_a_confusion_matrix_says_what_it_counts(names, labels):
    counts = pd.DataFrame(np.eye(2)).rename_axis(index=names[0], columns=names[1])
    figures.confusion_matrix(counts, ax := Figure().subplots())
    assert (ax.get_ylabel(), ax.get_xlabel()) == labels


@pytest.mark.skipif(
    subprocess.getstatusoutput("kpsewhich booktabs.sty")[0] != 0 and "CI" not in os.environ,
    reason="needs pdflatex with booktabs",
)
def test_every_table_compiles_and_fits_the_column(tmp_path):
    venue = "icml"
    rows = pd.DataFrame({"α and Δ": [*NAMES, "$\\tau^2$, café"], "FAA ↑": range(5)})
    figures.export(figures.Table(rows), "names", venue=venue)
    assert (
        r"$\tau^2$"
        in figures.export(figures.Table(rows), "maths", venue=venue, maths=True)[0].read_text()
    )
    study = Study("laptop")
    for name in ("table1", "table3", "table4", "table-a5", "every-method", "hide-plus"):
        shown = study.draw(name)
        figures.export(shown.item, name, venue=venue)
        figures.export(shown.findings, f"{name}-findings", venue=venue)
    boxes = [
        rf"\sbox0{{\input{{{f.stem}}}}}\typeout{{WIDTH \the\wd0}}\usebox0\newpage"
        for f in tmp_path.glob("*.tex")
    ]
    page = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}%s\end{document}"
    (tmp_path / "paper.tex").write_text(page % "\n".join(boxes))
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"],
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert done.returncode == 0, done.stdout[-1000:]
    widths = [float(points) / 72.27 for points in re.findall(r"WIDTH ([\d.]+)pt", done.stdout)]
    assert len(widths) == len(boxes) == 14
    assert max(widths) <= VENUES[venue][0] + 0.01


def test_methods_are_sorted_and_stay_legible_in_a_narrow_column(trained):
    records = [
        trained.record | configure(method=method).as_record() | {"faa": 7 * index % 20}
        for index, method in enumerate(METHODS)
    ]
    plot = figures.methods_plot(records)
    values = marks(plot.axes[0], "o")
    from_top = [values[label.get_text()] for label in plot.axes[0].get_yticklabels()]
    assert from_top == sorted((record["faa"] for record in records), reverse=True)
    assert len({line.get_color() for line in plot.axes[0].lines}) == 1
    plot.fit(3.25)
    plot.draw_without_rendering()
    assert plot.axes[0].get_position().width > 0.4
    for footer in (True, False):
        svg = figures.export(plot, "methods", venue="icml", footer=footer)[1]
        assert ("made here" in " ".join(svg_texts(svg))) == footer


def test_a_row_does_not_rise_by_lacking_the_harder_panel():
    rows = [("easy", "weak", 83), ("easy", "strong", 86), ("hard", "strong", 60)]
    plot = figures.dot_plot(pd.DataFrame(rows, columns=["data", "variant", "value"]), col="data")
    assert [label.get_text() for label in plot.axes[0].get_yticklabels()] == ["strong", "weak"]


def test_a_routers_choice_stands_apart_from_the_predicted_classs_task(trained):
    plot = figures.methods_plot([trained, trained.vary(method="ncm")], "task_accuracy")
    assert {ax.get_title(): list(marks(ax, "o")) for ax in plot.axes} == {
        "vit,\ntask by the router": ["HiDe-Prompt"],
        "vit,\ntask by the predicted class": ["Nearest mean"],
    }


def test_the_users_font_is_the_one_drawn_and_embedded(trained):
    with (
        plt.rc_context({"font.family": ["DejaVu Serif", "STIXGeneral"]}),
        warnings.catch_warnings(action="error"),
    ):
        svg = figures.export(figures.comparison({"ℊ": trained}), "font")[1].read_text()  # noqa: RUF001
    assert "@font-face{font-family:'STIXGeneral'" in svg
    assert "DejaVu Sans" not in svg


def test_a_row_without_a_label_stays_and_the_least_forgetting_is_best():
    table = figures.Table(pd.DataFrame({"first_task": [None, "4"], "ffm": [2.0, 9.0]}))
    assert table.markdown().splitlines()[2:] == ["| None | **2.00** |", "| 4 | 9.00 |"]


def test_a_figure_of_one_block_names_it(trained):
    weights = probes.component_attention(trained.vary(method="coda"))
    assert all("Block 2" in ax.get_title() for ax in figures.component_plot(weights, block=2).axes)
