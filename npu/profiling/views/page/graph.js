// The groups as boxes, from left to right by their distance from the inputs.

const BOX = { width: 232, gapX: 36, gapY: 14, line: 15, head: 42, tensors: 6 };

/** A box is one column after its furthest source. Each program starts a column of its own. */
function layOut(groups) {
  const boxes = [];
  const heights = [];
  let firstColumn = 0;
  groups.forEach((group, place) => {
    if (group.first === place) firstColumn = heights.length;
    const sources = group.sources.map((each) => boxes[group.first + each]).filter(Boolean);
    const column = sources.reduce((most, each) => Math.max(most, each.column + 1), firstColumn);
    const height = BOX.head + BOX.line * Math.min(group.tensors.length, BOX.tensors) + 4;
    const [x, y] = [1 + column * (BOX.width + BOX.gapX), heights[column] ?? 34];
    heights[column] = y + height + BOX.gapY;
    boxes.push({ group, sources, column, x, y, height });
  });
  return { boxes, heights };
}

/** An edge that skips columns goes over the boxes between. */
function edgePath(from, to) {
  const [x1, y1, x2, y2] = [from.x + BOX.width, from.y + 16, to.x, to.y + 16];
  const bend = (xa, ya, xb, yb) => `C${(xa + xb) / 2},${ya} ${(xa + xb) / 2},${yb} ${xb},${yb}`;
  const arrow = "m-5,-3l5,3l-5,3";
  if (to.column === from.column + 1) return `M${x1},${y1}${bend(x1, y1, x2, y2)}${arrow}`;
  const over = 28 - 4 * Math.min(to.column - from.column - 1, 6);
  const [up, down] = [x1 + BOX.gapX, x2 - BOX.gapX];
  return `M${x1},${y1}${bend(x1, y1, up, over)}H${down}${bend(down, over, x2, y2)}${arrow}`;
}

function groupBox({ group, x, y, height }) {
  const edge = BOX.width - 8;
  const text = (content, x, y, more = {}) => svg("text", { x, y, ...more }, content);
  const stripe = svg("rect", { x: 0.5, y: 5, width: 3, height: height - 10 });
  stripe.style.fill = `var(--${group.busiest})`;
  const busiest = `${profile.engines[group.busiest]} ${percent(group.busy[group.busiest], group.cycles)}`;
  const box = svg(
    "g",
    { class: "group", transform: `translate(${x},${y})` },
    svg("rect", { class: "box", width: BOX.width, height, rx: 6 }),
    stripe,
    text(group.runs > 1 ? `${group.name} × ${count(group.runs)}` : group.name, 10, 17, { class: "strong" }),
    text(cardTime(group.cycles), edge, 17, { class: "strong", "text-anchor": "end" }),
    text(splitOf(group).replace(/^(.{19}).{2,}$/, "$1…"), 10, 32),
    text(busiest, edge, 32, { "text-anchor": "end" }),
  );
  const { tensors } = group;
  const hidden = tensors.length - BOX.tensors + 1;
  const shown = hidden > 1 ? tensors.toSpliced(BOX.tensors - 2, hidden, null) : tensors;
  shown.forEach((tensor, line) => {
    const y = BOX.head + 9 + BOX.line * line;
    if (!tensor) return box.append(text(`… ${hidden} more`, 10, y));
    const row = svg(
      "g",
      {},
      text(shortened(tensor.origin, 28), 10, y),
      text(tensor.scope.toUpperCase(), edge, y, { class: "strong", "text-anchor": "end" }),
    );
    withTip(row, (event) => {
      event.stopPropagation();
      return [tensor.origin, `${size(tensor.size_bytes)} in ${tensor.scope.toUpperCase()}`];
    });
    box.append(row);
  });
  return box;
}

function drawGraph(plot, timeline) {
  const { boxes, heights } = layOut(profile.groups);
  plot.setAttribute("width", heights.length * (BOX.width + BOX.gapX));
  plot.setAttribute("height", heights.reduce((most, each) => Math.max(most, each), 0));
  for (const box of boxes) {
    for (const source of box.sources) {
      plot.append(svg("path", { class: "edge", d: edgePath(source, box) }));
    }
  }
  boxes.forEach((box, group) => {
    const { name } = box.group;
    const reveal = () => timeline.reveal(name, { group });
    plot.append(asButton(groupBox(box), name, () => groupLines(box.group), reveal));
  });
}
