// The rate of the MME's work against the work for each byte through DDR, on logarithmic axes.

function drawRoofline(plot, timeline) {
  const [width, height, left, right, top, bottom] = [720, 280, 52, 708, 8, 244];
  plot.setAttribute("viewBox", `0 0 ${width} ${height}`);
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
    plot.append(svg("text", { x, y, "text-anchor": anchor, ...more }, text));
  const number = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 3 });

  for (let power = xLow; power <= xHigh; power++) {
    const at = x(10 ** power);
    plot.append(svg("path", { class: "grid", d: `M${at},${top}V${bottom}` }));
    label(number(10 ** power), at, bottom + 14, power === xHigh ? "end" : "middle");
  }
  for (let power = yLow; power <= yHigh; power++) {
    const at = y(10 ** power);
    plot.append(svg("path", { class: "grid", d: `M${left},${at}H${right}` }));
    label(power < -3 ? `1e${power}` : number(10 ** power), left - 6, at + 4, "end");
  }
  label("MME operations for each byte through DDR", (left + right) / 2, height - 4, "middle");
  label("TOPS", -(top + bottom) / 2, 10, "middle", { transform: "rotate(-90)" });

  for (const [name, rate] of [["FP16", fp16], ...(profile.int8 ? [["INT8", peak]] : [])]) {
    const d = `M${left},${y(slope * 10 ** xLow)}L${x(rate / slope)},${y(rate)}H${right}`;
    plot.append(svg("path", { class: "roof", d }));
    label(`MME in ${name}: ${number(rate)} TOPS`, right, y(rate) - 6, "end");
  }
  const halfway = Math.sqrt((10 ** xLow * fp16) / slope);
  label(`DDR: ${number(slope * 1000)} GB/s`, x(halfway) - 8, y(halfway * slope) - 8, "end");

  const rates = ({ intensity, rate }) =>
    `${number(rate)} TOPS; ` +
    (Number.isFinite(intensity) ? `${number(intensity)} operations a byte` : "nothing through DDR");
  for (const each of groups.sort((a, b) => b.usage.cycles - a.usage.cycles)) {
    const r = 2.5 + 9 * Math.sqrt(each.usage.cycles / groups[0].usage.cycles);
    const dot = svg("circle", { class: "dot", cx: x(each.intensity), cy: y(each.rate), r });
    dot.style.fill = `var(--${each.usage.busiest})`;
    dot.addEventListener("click", () => timeline.reveal({ group: each.group }));
    plot.append(withTip(dot, () => [...groupLines(each.usage), rates(each)]));
  }
  if (!works(whole)) return label("This run has no work for the MME.", left + 12, top + 16, "start");
  const [cx, cy] = [x(whole.intensity), y(whole.rate)];
  const mark = svg("path", { class: "whole", d: `M${cx},${cy - 7}l7,7l-7,7l-7,-7z` });
  plot.append(withTip(mark, () => ["The whole run", rates(whole)]));
  plot.append(svg("path", { class: "whole", d: `M${right - 150},${bottom - 20}l6,6l-6,6l-6,-6z` }));
  label(`whole run: ${number(whole.rate)} TOPS`, right - 140, bottom - 10, "start");
}
