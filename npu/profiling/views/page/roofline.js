// The rate of the MME's work against the work for each byte through DDR, on logarithmic axes.

/** It is drawn anew for each width, since scaling it would shrink its text. */
function addRoofline(plot, timeline) {
  new ResizeObserver(() => drawRoofline(plot, timeline)).observe(plot);
  const idle = profile.groups.filter((group) => !(group.macs && group.cycles));
  const share = percent(idle.reduce((sum, group) => sum + group.cycles, 0), profile.usage.cycles);
  byId("left-out").hidden = !idle.length;
  byId("left-out").textContent = `Not shown: ${counted(idle.length, "group")} with no MME work, and ${share} of the cycles.`;
}

/** Largest first, so that small dots lie on top. One that would cover another's centre joins it. */
function dotsOf(points) {
  const dots = [];
  for (const point of points.toSorted((a, b) => b.usage.cycles - a.usage.cycles)) {
    const r = 3.5 + 8 * Math.sqrt(point.usage.cycles / (dots[0]?.points[0] ?? point).usage.cycles);
    const under = dots.find(({ cx, cy }) => Math.hypot(cx - point.cx, cy - point.cy) <= r + 1.5);
    if (under) under.points.push(point);
    else dots.push({ cx: point.cx, cy: point.cy, r, points: [point] });
  }
  return dots;
}

function dotElement({ cx, cy, r, points }, describe, timeline) {
  const isShared = points.length > 1;
  const dot = svg("circle", { class: isShared ? "dot shared" : "dot", cx, cy, r });
  dot.style.fill = `var(--${points[0].usage.busiest})`;
  let next = 0;
  const lines = () => [
    ...groupLines(points[next].usage),
    describe(points[next]),
    ...(isShared ? [`${next + 1} of ${points.length} groups here`] : []),
  ];
  return asButton(dot, points.map((each) => each.usage.name).join(", "), lines, () => {
    const { usage, group } = points[next];
    next = (next + 1) % points.length;
    timeline.reveal(usage.name, { group });
  });
}

function drawRoofline(plot, timeline) {
  const { width, height } = plot.getBoundingClientRect();
  const [left, right, top, bottom] = [52, width - 12, 8, height - 36];
  plot.replaceChildren();
  const { card } = profile;
  const fp16 = teraOps(card.macs_per_cycle);
  const peak = profile.int8 ? 2 * fp16 : fp16;
  const slope = teraOps(card.ddr_bytes_per_cycle) / 2;

  const point = (usage) => ({
    usage,
    intensity: (2 * usage.macs) / ddrBytes(usage),
    rate: teraOps(usage.macs / usage.cycles),
  });
  const works = ({ rate }) => rate > 0 && rate < Infinity;
  const whole = point(profile.usage);
  const groups = profile.groups.map((each, group) => ({ ...point(each), group })).filter(works);
  const all = [whole, ...groups].filter(works);

  const decade = (pick, initial, values) =>
    values.reduce((found, value) => pick(found, Math.log10(value)), Math.log10(initial));
  const intensities = all.map((each) => each.intensity).filter(Number.isFinite);
  const xLow = Math.floor(decade(Math.min, peak / slope / 20, intensities));
  const xHigh = Math.ceil(decade(Math.max, (5 * peak) / slope, intensities));
  const yLow = Math.floor(decade(Math.min, slope * 10 ** xLow, all.map((each) => each.rate)));
  const yHigh = Math.log10(peak * 2.5);
  const x = (value) =>
    left + (right - left) * clamp((Math.log10(value) - xLow) / (xHigh - xLow), 0, 1);
  const y = (value) => bottom - ((bottom - top) * (Math.log10(value) - yLow)) / (yHigh - yLow);
  const label = (text, x, y, anchor, more = {}) =>
    plot.appendChild(svg("text", { x, y, "text-anchor": anchor, ...more }, text));
  const number = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 3 });
  const tick = (power) => (Math.abs(power) > 3 ? `1e${power}` : number(10 ** power));
  const decadesPerTick = Math.ceil((46 * (xHigh - xLow)) / (right - left));

  for (let power = xLow; power <= xHigh; power++) {
    const at = x(10 ** power);
    plot.append(svg("path", { class: "grid", d: `M${at},${top}V${bottom}` }));
    if (power % decadesPerTick === 0) label(tick(power), at, bottom + 14, power === xHigh ? "end" : "middle");
  }
  for (let power = yLow; power <= yHigh; power++) {
    const at = y(10 ** power);
    plot.append(svg("path", { class: "grid", d: `M${left},${at}H${right}` }));
    label(tick(power), left - 6, at + 4, "end");
  }
  label("MME operations for each byte through DDR", (left + right) / 2, height - 4, "middle");
  label("TOPS", -(top + bottom) / 2, 10, "middle", { transform: "rotate(-90)" });

  for (const [name, rate] of [["FP16", fp16], ...(profile.int8 ? [["INT8", peak]] : [])]) {
    const d = `M${left},${y(slope * 10 ** xLow)}L${x(rate / slope)},${y(rate)}H${right}`;
    plot.append(svg("path", { class: "roof", d }));
    label(`MME in ${name}: ${number(rate)} TOPS`, right, y(rate) - 6, "end");
  }
  const halfway = Math.sqrt((10 ** xLow * fp16) / slope);
  label(`DDR: ${number(slope * 1000)} GB/s`, Math.max(x(halfway) - 8, left + 84), y(halfway * slope) - 12, "end");

  const rates = ({ intensity, rate }) =>
    `${number(rate)} TOPS; ` +
    (Number.isFinite(intensity) ? `${number(intensity)} operations a byte` : "nothing through DDR");
  const placed = groups.map((each) => ({ ...each, cx: x(each.intensity), cy: y(each.rate) }));
  plot.append(...dotsOf(placed).map((dot) => dotElement(dot, rates, timeline)));
  if (!works(whole)) return label("This run has no work for the MME.", left + 12, top + 16, "start");
  const [cx, cy] = [x(whole.intensity), y(whole.rate)];
  plot.append(svg("path", { class: "whole", d: `M${cx},${cy - 5}l5,5l-5,5l-5,-5z` }));
  plot.append(svg("path", { class: "whole", d: `M${right - 150},${bottom - 19}l5,5l-5,5l-5,-5z` }));
  const legend = label(`whole run: ${number(whole.rate)} TOPS`, right - 140, bottom - 10, "start");
  withTip(legend, () => ["The whole run", rates(whole)]);
}
