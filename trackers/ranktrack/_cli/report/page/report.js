// Draws the map of the ranks and the curves, and sorts the tables. The rest of the page needs no script.
// Users' text goes into the page only as `textContent`, and into Plotly only through `inert`.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly reads some HTML in its labels and hovers.
function inert(text, most = 80) {
  const short = text.length > most ? `${text.slice(0, most - 1)}…` : text;
  return short.replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`);
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function swatch(background, className = "") {
  const made = element("i", { className });
  made.style.background = background;
  return made;
}

function axis(settings) {
  const look = { gridcolor: colour("rule"), zeroline: false, automargin: true };
  return { ...look, exponentformat: "SI", ticklabelstandoff: 4, ...settings };
}

function verticalLine(x, lineColour) {
  const line = { color: lineColour, width: 1, dash: "dot" };
  return { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line };
}

function breakLine(trace) {
  for (const list of [trace.x, trace.y, trace.text]) list.push(null);
}

function plot(target, traces, layout, buttons) {
  const shared = {
    paper_bgcolor: colour("panel"),
    plot_bgcolor: colour("panel"),
    font: { family: "system-ui, sans-serif", size: 11, color: colour("muted") },
    hoverlabel: { bgcolor: colour("panel"), bordercolor: colour("faint"), font: { color: colour("ink") } },
    modebar: { bgcolor: colour("panel"), color: colour("faint"), activecolor: colour("ink") },
    showlegend: false,
    // A finger must be able to scroll past a chart. The buttons switch zooming on.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  const config = { responsive: true, displaylogo: false, showTips: false, modeBarButtons: [buttons] };
  return Plotly.react(target, traces, { ...shared, ...layout }, config);
}

// The map of the ranks.

const SILENT = -1;
const PIXELS_OF_A_CELL = 3;
const rounded = (value) => String(Number(value.toPrecision(4)));
const bytes = (value) => (value < 1e9 ? `${rounded(value / 2 ** 20)} MiB` : `${rounded(value / 2 ** 30)} GiB`);
const QUANTITIES = {
  seconds: { name: "Step time", format: (value) => `${rounded(value)} s`, suffix: " s", leastSpan: 4 },
  waiting: { name: "Waiting", format: (value) => `${Math.round(100 * value)}%`, suffix: "%", factor: 100 },
  loss: { name: "Loss", format: rounded, suffix: "", leastSpan: 4 },
  host_memory: { name: "Memory", format: bytes, leastSpan: 2 },
  gpu_memory: { name: "GPU memory", format: bytes, leastSpan: 2 },
};

class RankMap {
  constructor(map) {
    this.map = map;
    this.target = byId("map");
    this.hasAllRanks = map.rows.length === map.worldSize;
    this.rows = this.hasAllRanks ? map.rows : [...map.rows, { rank: null, host: "" }];
    [this.unit, this.suffix] = [[86400, " d"], [3600, " h"], [60, " min"], [1, " s"]].find(
      ([seconds]) => map.duration > 4 * seconds || seconds === 1,
    );
    this.range = null;
    this.finding = null;
    const known = Object.keys(QUANTITIES).filter((name) => name in map.quantities);
    this.quantity = [map.findings[0]?.quantity, ...known].find((name) => known.includes(name));
    for (const name of known) {
      const onclick = () => this.show({ quantity: name });
      byId("quantities").append(element("button", { value: name, onclick }, QUANTITIES[name].name));
    }
    byId("whole-run").onclick = () => this.show({ range: null, finding: null });
    this.show({}).then(() => this.target.on("plotly_relayout", (change) => this.followZoom(change)));
  }

  followZoom(change) {
    if ("xaxis.range[0]" in change) {
      this.show({ range: this.target.layout.xaxis.range.map((x) => x * this.unit) });
    } else if (change["xaxis.autorange"] || change["xaxis.range"]) {
      this.show({ range: null });
    } else if (change.autosize) {
      this.show({});
    }
  }

  showFinding(finding) {
    const margin = Math.max(0.5 * (finding.ended - finding.began), 0.05 * this.map.duration, 2);
    const range = [Math.max(0, finding.began - margin), Math.min(this.map.duration, finding.ended + margin)];
    const quantity = finding.quantity in this.map.quantities ? finding.quantity : this.quantity;
    this.show({ range, quantity, finding });
  }

  show(changes) {
    Object.assign(this, changes);
    for (const button of byId("quantities").children) button.ariaPressed = button.value === this.quantity;
    byId("whole-run").hidden = !this.range;
    const isNarrow = this.target.clientWidth < 600;
    const range = this.range ?? [0, 1.01 * this.map.duration];
    const count = Math.max(40, Math.round((this.target.clientWidth - 150) / PIXELS_OF_A_CELL));
    const cells = { start: range[0], width: (range[1] - range[0]) / count, count };
    const scale = this.colourScale();
    const rowsHeight = this.rows.length * Math.max(15, Math.min(34, 260 / this.rows.length));
    const height = rowsHeight + 160;
    const [troubles, troubleLegend] = this.troubleTraces(cells);
    byId("map-legend").replaceChildren(scale.legend, ...troubleLegend, ...this.markLegend());
    byId("line-legend").replaceChildren(...this.lineLegend());
    const marks = this.marks(range);
    const traces = [this.valueTrace(cells, scale), ...troubles, marks.trace, ...this.lineTraces()];
    const yaxis = {
      domain: [1 - rowsHeight / height, 1],
      range: [this.rows.length - 0.5, -0.5],
      tickvals: this.rows.map((_, index) => index),
      ticktext: this.rows.map((row, index) => this.label(row, index, isNarrow)),
    };
    const yaxis2 = {
      domain: [0, 140 / height],
      type: scale.isLog && this.quantity === "loss" ? "log" : "linear",
      ticksuffix: this.lineUnit().suffix,
      ...(this.quantity === "waiting" ? { range: [-5, 105] } : { rangemode: "tozero" }),
    };
    const xaxis = { range: range.map((x) => x / this.unit), ticksuffix: this.suffix, anchor: "y2", showgrid: false };
    this.target.style.height = `${height + 64}px`;
    const layout = {
      height: height + 64,
      margin: { l: 10, r: 8, t: 36, b: 28 },
      xaxis: axis({ ...xaxis, ticks: "outside", tickcolor: colour("rule") }),
      yaxis: axis({ ...yaxis, fixedrange: true, showgrid: false, ticks: "" }),
      yaxis2: axis({ ...yaxis2, fixedrange: true, nticks: 4, minorloglabels: "complete" }),
      hovermode: "closest",
      shapes: marks.shapes,
      annotations: marks.annotations,
    };
    return plot(this.target, traces, layout, ["zoom2d"]);
  }

  // Returns the unit of the lines. For memory it is that of the largest value, as in the legend.
  lineUnit() {
    const { format, suffix, factor = 1 } = QUANTITIES[this.quantity];
    if (format !== bytes) return { suffix, factor };
    const isLarge = this.map.quantities[this.quantity].rows.flat().some((value) => value >= 1e9);
    return isLarge ? { suffix: " GiB", factor: 2 ** -30 } : { suffix: " MiB", factor: 2 ** -20 };
  }

  lineLegend() {
    const marked = this.rows.filter((row) => this.isMarked(row)).map((row) => row.rank);
    const others = this.map.rows.length > marked.length;
    const entries = [
      marked.length && ["alarm", marked.length > 1 ? "the ranks in red" : `rank ${marked[0]}`],
      others && (marked.length ? ["faint", "other ranks"] : ["accent", "a line for each row"]),
      marked.length && !this.hasAllRanks && ["accent", "the median"],
    ].filter(Boolean);
    const spans = entries.map(([fill, name]) => element("span", {}, swatch(colour(fill)), name));
    return [`${QUANTITIES[this.quantity].name}:`, ...spans];
  }

  isMarked(row) {
    const finding = this.finding ?? this.map.findings[0];
    const hasSuspects = !this.finding && this.rows.some((each) => each.isSuspect);
    return hasSuspects ? row.isSuspect : Boolean(finding?.ranks.includes(row.rank));
  }

  label(row, index, isNarrow) {
    if (row.rank === null) return isNarrow ? "median" : `median of all ${this.map.worldSize.toLocaleString("en")}`;
    const isFirst = row.host !== this.rows[index - 1]?.host;
    const host = isFirst ? `${inert(row.host, isNarrow ? 9 : 24)}   ` : "";
    const name = isNarrow ? `${row.rank}` : `rank ${row.rank}`;
    const style = `color:${colour(this.isMarked(row) ? "alarm" : "ink")}`;
    return `${host}<span style="${style}">${this.isMarked(row) ? `<b>${name}</b>` : name}</span>`;
  }

  name(row) {
    return row.rank === null ? "the median" : `rank ${row.rank}${row.host && ` on ${inert(row.host)}`}`;
  }

  // Returns each row's value in each cell. Of the columns that touch a cell, the highest `score` wins.
  binned(quantity, cells, score) {
    const grid = this.map.quantities[quantity];
    return this.rows.map((_, index) => {
      const found = new Array(cells.count).fill(null);
      grid.ends.forEach((end, column) => {
        const own = grid.rows[index]?.[column] ?? null;
        const median = grid.median[column];
        if (own === null && (this.hasAllRanks || median === null)) return;
        const value = Number(own ?? median);
        const entry = { value, end, isOwn: own !== null, score: score(value, Number(median)) };
        const last = Math.min(cells.count - 1, Math.floor((end - cells.start) / cells.width));
        const first = Math.min(last, Math.ceil((grid.starts[column] - cells.start) / cells.width));
        if (grid.starts[column] > cells.start + cells.count * cells.width) return;
        for (let cell = Math.max(0, first); cell <= last; cell++) {
          if (!found[cell] || entry.score > found[cell].score) found[cell] = entry;
        }
      });
      return found;
    });
  }

  heatmap(cells, binned, level, describe, settings) {
    return {
      type: "heatmap",
      x: Array.from({ length: cells.count + 1 }, (_, edge) => (cells.start + edge * cells.width) / this.unit),
      y: Array.from({ length: this.rows.length + 1 }, (_, edge) => edge - 0.5),
      z: binned.map((row) => row.map((entry) => entry && level(entry.value))),
      text: binned.map((row, index) => row.map((entry) => entry && describe(this.rows[index], entry))),
      hoverinfo: "text",
      hoverongaps: false,
      showscale: false,
      ygap: 2,
      zmin: 0,
      zmax: 1,
      ...settings,
    };
  }

  // The scale is logarithmic where it can be, and never so narrow that noise looks like a fault.
  colourScale() {
    const { format, leastSpan } = QUANTITIES[this.quantity];
    const gradient = swatch(`linear-gradient(to right, ${colour("low")}, ${colour("high")})`, "scale");
    if (this.quantity === "waiting") {
      const legend = element("span", {}, "waits for others", gradient, "never waits");
      return { legend, level: (value) => (value < 0 ? null : 1 - value) };
    }
    const values = this.map.quantities[this.quantity].rows.flat().filter(Number.isFinite);
    values.sort((a, b) => a - b);
    const low = values[Math.floor(values.length / 4)] ?? 0; // The lowest values would only use up the contrast.
    const isLog = values[0] > 0;
    const high = Math.max(values.at(-1) ?? 0, isLog ? leastSpan * low : low);
    const position = (value) => (isLog ? Math.log : Number)(Math.max(value, low));
    const span = position(high) - position(low) || 1;
    const level = (value) => (Number.isFinite(value) ? (position(value) - position(low)) / span : null);
    return { legend: element("span", {}, `≤ ${format(low)}`, gradient, format(high)), level, isLog };
  }

  valueTrace(cells, scale) {
    const { name, format } = QUANTITIES[this.quantity];
    const isWaiting = this.quantity === "waiting";
    const binned = this.binned(this.quantity, cells, (value, median) => (isWaiting ? Math.abs(value - median) : value));
    const describe = (row, { value, isOwn, end }) => {
      const whose = isOwn || row.rank === null ? "" : "not recorded; the median is ";
      return `${this.name(row)}<br>${name}: ${whose}${format(value)}<br>at ${rounded(end / this.unit)}${this.suffix}`;
    };
    const colorscale = [[0, colour("low")], [1, colour("high")]];
    return this.heatmap(cells, binned, scale.level, describe, { name: "values", colorscale });
  }

  // Silence is drawn over whichever quantity is shown, and a NaN over the loss.
  troubleTraces(cells) {
    const traces = [];
    const legend = [];
    for (const [quantity, code, fill, name] of [
      ["loss", Infinity, "alarm", "loss not finite"],
      ["waiting", SILENT, "ink", "silent"],
    ]) {
      if (quantity === "loss" && quantity !== this.quantity) continue;
      if (!this.map.quantities[quantity]?.rows.flat().some((value) => Number(value) === code)) continue;
      const binned = this.binned(quantity, cells, (value) => Number(value === code));
      const colorscale = [[0, colour(fill)], [1, colour(fill)]];
      const describe = (row) => `${this.name(row)}<br>${name}`;
      traces.push(this.heatmap(cells, binned, (value) => (value === code ? 1 : null), describe, { name, colorscale }));
      legend.push(element("span", {}, swatch(colour(fill)), name));
    }
    return [traces, legend];
  }

  lineTraces() {
    const grid = this.map.quantities[this.quantity];
    const { format } = QUANTITIES[this.quantity];
    const { factor } = this.lineUnit();
    const hasMarked = this.rows.some((row) => this.isMarked(row));
    const traces = this.rows.map((row, index) => {
      const isMarked = this.isMarked(row);
      const trace = { name: `${row.rank}`, x: [], y: [], text: [], yaxis: "y2", hoverinfo: "text", isMarked };
      (grid.rows[index] ?? grid.median).forEach((value, column) => {
        const isDrawn = Number.isFinite(value) && (value >= 0 || this.quantity !== "waiting");
        if (grid.starts[column] > grid.ends[column - 1]) breakLine(trace);
        trace.x.push(grid.ends[column] / this.unit);
        trace.y.push(isDrawn ? value * factor : null);
        trace.text.push(isDrawn ? `${this.name(row)}<br>${format(value)}` : "");
      });
      const color = colour(isMarked ? "alarm" : row.rank === null || !hasMarked ? "accent" : "faint");
      const hasMarkers = grid.ends.length < 40 || (isMarked && !this.hasAllRanks);
      const mode = hasMarkers ? "lines+markers" : "lines";
      return { ...trace, mode, marker: { size: 4, color }, line: { color, width: isMarked ? 1.8 : 1.2 } };
    });
    return traces.sort((a, b) => a.isMarked - b.isMarked);
  }

  markLegend() {
    const hasDeaths = this.map.attempts.some((attempt) => attempt.cause?.ranks.length);
    const hasHangs = this.map.findings.some((finding) => finding.kind === "stall" && finding.ranks.length);
    const entries = [];
    if (hasHangs) entries.push(element("span", {}, swatch(colour("stuck")), "holds up the job"));
    if (hasDeaths) entries.push(element("span", {}, "✕ at fault for the end"));
    if (this.map.rewinds.length) entries.push(element("span", {}, swatch(colour("faint")), "rewound later"));
    return entries;
  }

  // Returns what marks the hosts, the findings, the restarts, the rewinds and the ranks that died.
  marks(range) {
    const shapes = [];
    const annotations = [];
    const marker = { symbol: "x", size: 15, color: colour("ink"), line: { color: colour("panel"), width: 2 } };
    const trace = { name: "endings", x: [], y: [], text: [], mode: "markers", hoverinfo: "text", marker };
    const rowsOf = (ranks) => this.rows.flatMap((row, index) => (ranks.includes(row.rank) ? [index] : []));
    const secondsInPixel = (range[1] - range[0]) / (this.target.clientWidth - 130);
    const taken = [[-Infinity, range[0]], [range[1], Infinity]];
    // A label goes to the first side of its line that has room, and is dropped if neither has.
    const label = (time, text, color, anchors = ["left", "right"]) => {
      const width = 7 * (text.length + 1) * secondsInPixel;
      const spanOf = (anchor) => (anchor === "left" ? [time, time + width] : [time - width, time]);
      const hasRoom = ([from, to]) => taken.every(([begin, end]) => to <= begin || from >= end);
      const xanchor = anchors.find((anchor) => hasRoom(spanOf(anchor)));
      if (!xanchor) return;
      taken.push(spanOf(xanchor));
      const place = { x: time / this.unit, y: 1, yref: "paper", xanchor, yanchor: "bottom" };
      annotations.push({ ...place, text: inert(text), showarrow: false, font: { color } });
    };
    this.rows.forEach((row, index) => {
      if (!index || row.host === this.rows[index - 1].host) return;
      const line = { color: colour("panel"), width: 5 };
      shapes.push({ type: "line", xref: "paper", x0: 0, x1: 1, y0: index - 0.5, y1: index - 0.5, line });
    });
    this.map.findings.forEach((finding, index) => {
      const began = Math.max(finding.began, Math.min(range[0], finding.ended));
      shapes.push(verticalLine(finding.began / this.unit, colour("alarm")));
      label(began, `${finding.kind} #${index + 1}`, colour("alarm"));
      const margin = Math.max(0, 6 * secondsInPixel - (finding.ended - finding.began) / 2);
      const span = { x0: (finding.began - margin) / this.unit, x1: (finding.ended + margin) / this.unit };
      const isHang = finding.kind === "stall";
      const look = isHang ? { fillcolor: colour("stuck"), line: { width: 0 } } : { line: { color: colour("alarm") } };
      const half = isHang ? 0.22 : 0.46;
      for (const row of rowsOf(finding.ranks)) {
        shapes.push({ type: "rect", y0: row - half, y1: row + half, ...span, ...look });
      }
    });
    for (const { number, started, cause } of this.map.attempts) {
      if (number > 1) {
        shapes.push(verticalLine(started / this.unit, colour("ink")));
        label(started, "restart", colour("ink"));
      }
      if (!cause) continue;
      shapes.push(verticalLine(cause.time / this.unit, colour("alarm")));
      label(cause.time, cause.reason.replace("_", " "), colour("alarm"), ["right", "left"]);
      for (const row of rowsOf(cause.ranks)) {
        trace.x.push(cause.time / this.unit);
        trace.y.push(row);
        trace.text.push(`${this.name(this.rows[row])}<br>${inert(cause.reason)}`);
      }
    }
    for (const [began, ended] of this.map.rewinds) {
      const look = { fillcolor: colour("faint"), opacity: 0.25, layer: "below", line: { width: 0 } };
      shapes.push({ type: "rect", x0: began / this.unit, x1: ended / this.unit, yref: "paper", y0: 0, y1: 1, ...look });
      label(began, "rewound", colour("muted"));
    }
    return { shapes, annotations, trace };
  }
}

// The curves.

const CHARTS_AT_A_TIME = 6;
const RUN_COLOURS = ["#3b7dd8", "#e8862a", "#2f9e6e", "#d6455d", "#8f6bd6", "#17a5b8", "#b3932a", "#d667b5", "#7d8792"];
const runColour = (run) => (data.runs.length > 1 ? RUN_COLOURS[run % RUN_COLOURS.length] : colour("accent"));

class Curves {
  constructor(curves) {
    this.curves = curves;
    this.hiddenRuns = new Set();
    this.moment = null;
    this.shown = new Map();
    byId("search").oninput = () => this.search();
    byId("log-scale").onchange = () => this.draw();
    byId("more").onclick = () => this.showMore();
    if (data.runs.length > 1) byId("run-legend").append(...data.runs.map((label, run) => this.runButton(label, run)));
    this.search();
  }

  runButton(label, run) {
    const button = element("button", { ariaPressed: true }, swatch(runColour(run)), label);
    button.onclick = () => {
      if (!this.hiddenRuns.delete(run)) this.hiddenRuns.add(run);
      button.ariaPressed = !this.hiddenRuns.has(run);
      this.draw();
    };
    return button;
  }

  showMoment(key, step) {
    if (!this.curves.some((curve) => curve.key === key)) return;
    this.moment = { key, step };
    byId("search").value = key;
    this.search();
  }

  search() {
    const words = byId("search").value.toLowerCase().split(/[\s*]+/);
    this.matches = this.curves.filter(({ key }) => words.every((word) => key.toLowerCase().includes(word)));
    this.shown.forEach((target) => Plotly.purge(target));
    this.shown.clear();
    byId("charts").replaceChildren();
    byId("no-match").hidden = this.matches.length > 0;
    this.showMore();
  }

  showMore() {
    // The user's curves do not share a turn with ranktrack's own, and no turn leaves just a few behind.
    const rest = this.matches.slice(this.shown.size);
    const alike = rest.filter(({ isOwn }) => isOwn === rest[0].isOwn);
    for (const curve of alike.length > 1.5 * CHARTS_AT_A_TIME ? alike.slice(0, CHARTS_AT_A_TIME) : alike) {
      const last = element("span", { className: "note" }, data.runs.length > 1 ? "" : `last ${curve.runs[0].last}`);
      const caption = element("figcaption", {}, element("strong", {}, curve.key), last);
      const target = element("div", { className: "chart" });
      const note = element("p", { className: "note" }, this.note(curve));
      byId("charts").append(element("figure", { className: "panel" }, caption, target, note));
      this.shown.set(curve, target);
      // Each chart gets a turn of its own, so that the page answers meanwhile.
      setTimeout(() => this.shown.get(curve) === target && this.drawOne(curve, target));
    }
    const left = this.matches.length - this.shown.size;
    const what = this.matches[this.shown.size]?.isOwn && !rest[0].isOwn ? "the system's curves" : "more";
    byId("more").hidden = !left;
    byId("more").textContent = `Show ${what} (${left.toLocaleString("en")})`;
  }

  note(curve) {
    const lines = curve.runs.flatMap((run) => run.lines);
    const count = curve.runs.reduce((sum, run) => sum + run.count, 0);
    const kept = lines.reduce((sum, line) => sum + (line.isAbandoned ? 0 : line.steps.length), 0);
    const [some, all] = [kept, count].map((number) => number.toLocaleString("en"));
    return [
      kept < count && `${some} of ${all} points: the extremes of each stretch.`,
      lines.some((line) => line.isAbandoned) && "Dotted lines were rewound.",
      lines.some((line) => !line.values.every(Number.isFinite)) && "✕ is a NaN or an infinity.",
    ].filter(Boolean).join(" ");
  }

  draw() {
    this.shown.forEach((target, curve) => this.drawOne(curve, target));
  }

  drawOne(curve, target) {
    const runs = curve.runs.filter(({ run }) => !this.hiddenRuns.has(run));
    const step = this.moment?.key === curve.key ? this.moment.step : NaN;
    const hasAxis = ({ x, lines }) => x && x === runs[0].x && lines.every((line) => line.xs.some(Number.isFinite));
    const x = Number.isNaN(step) && runs.every(hasAxis) ? runs[0]?.x : null;
    const traces = runs.flatMap(({ run, lines }) => lines.flatMap((line) => this.traces(line, run, x)));
    const title = { text: x ? inert(x, 40) : curve.isOwn ? "sample" : "step", standoff: 4, font: { size: 11 } };
    const isLog = byId("log-scale").checked;
    const layout = {
      margin: { l: 30, r: 6, t: 10, b: 30 },
      xaxis: axis({ title, showgrid: false, linecolor: colour("rule"), ticks: "outside", tickcolor: colour("rule") }),
      yaxis: axis({ type: isLog ? "log" : "linear", exponentformat: "e", nticks: 6, minorloglabels: "complete" }),
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      hovermode: "closest",
      hoverdistance: 60,
      shapes: Number.isNaN(step) ? [] : [verticalLine(step, colour("alarm"))],
      uirevision: "kept",
    };
    layout.yaxis.uirevision = `${isLog}`; // A range of values means something else on the other scale.
    const values = traces.filter((trace) => !trace.yaxis).flatMap((trace) => trace.y).filter(Number.isFinite);
    if (!isLog && values[0] && values.every((value) => Math.abs(value / values[0] - 1) < 1e-12)) {
      layout.yaxis.range = [Math.min(0, 2 * values[0]), Math.max(0, 2 * values[0])]; // Rounding is no trend.
    }
    if (!values.length && runs.length) {
      layout.yaxis.visible = false;
      layout.annotations = [{ text: "No value is finite.", xref: "paper", yref: "paper", showarrow: false }];
    }
    if (!x && runs.every((run) => run.count < 5)) layout.xaxis.tickvals = traces.flatMap((trace) => trace.x);
    plot(target, traces, layout, ["zoom2d", "pan2d", "autoScale2d"]);
  }

  // Returns a line, which breaks where the step goes back, and crosses for the values that are not finite.
  traces(line, run, x) {
    const color = line.isAbandoned ? colour("faint") : runColour(run);
    const mode = line.steps.length < 40 ? "lines+markers" : "lines";
    const look = { color, width: 1.5, dash: line.isAbandoned ? "dot" : "solid", simplify: false };
    const finite = { x: [], y: [], text: [], hoverinfo: "text", mode, line: look, marker: { color, size: 5 } };
    const marker = { symbol: "x", size: 5, color: data.runs.length > 1 ? color : colour("alarm") };
    const others = { x: [], y: [], text: [], hoverinfo: "text", mode: "markers", yaxis: "y2", marker };
    const whose = data.runs.length > 1 ? `${inert(data.runs[run])}<br>` : "";
    line.steps.forEach((step, index) => {
      const value = line.values[index];
      const at = x ? line.xs[index] : step;
      if (!Number.isFinite(at)) return; // The key on the x axis had no value yet.
      const trace = Number.isFinite(value) ? finite : others;
      if (step < line.steps[index - 1]) breakLine(finite);
      trace.x.push(at);
      trace.y.push(trace === finite ? value : 0.96);
      trace.text.push(`${whose}<b>${value}</b><br>step ${step}${x ? `, ${inert(x, 40)} ${at}` : ""}`);
    });
    return others.x.length ? [finite, others] : [finite];
  }
}

// The tables.

function sortBy(heading) {
  const direction = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.children) other.ariaSort = null;
  heading.ariaSort = direction > 0 ? "ascending" : "descending";
  const body = heading.closest("table").tBodies[0];
  const rows = [...body.rows].sort((...pair) => {
    const cells = pair.map((row) => row.cells[heading.cellIndex]);
    const [a, b] = cells.map((cell) => Number(cell.dataset.number));
    if (Number.isNaN(a) !== Number.isNaN(b)) return Number.isNaN(a) ? 1 : -1; // What is missing stays last.
    return direction * (a - b || cells[0].textContent.localeCompare(cells[1].textContent, "en", { numeric: true }));
  });
  body.append(...rows);
}

const rankMap = data.map && new RankMap(data.map);
const curves = data.curves.keys.length ? new Curves(data.curves.keys) : null;
for (const heading of document.querySelectorAll("th")) heading.onclick = () => sortBy(heading);
for (const link of document.querySelectorAll("[data-finding]")) {
  link.onclick = () => {
    rankMap?.showFinding(data.map.findings[link.dataset.finding]);
    curves?.showMoment(link.dataset.key, Number(link.dataset.step));
  };
}
byId("console")?.scrollTo(0, byId("console").scrollHeight);
matchMedia("(prefers-color-scheme: dark)").onchange = () => {
  rankMap?.show({});
  curves?.draw();
};
