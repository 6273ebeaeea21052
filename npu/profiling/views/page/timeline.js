// The groups, each engine's instructions and each memory's contents, on one axis that zooms.

const GUTTER = 120;
const AXIS_HEIGHT = 20;
const MIN_CYCLES = 50;

/** The place of the first of these items, which are in order, that ends after `cycle`. */
function firstAfter(items, cycle) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (items[middle].end > cycle) high = middle;
    else low = middle + 1;
  }
  return low;
}

function decodeBars(numbers) {
  const bars = [];
  for (let at = 0, end = 0; at < numbers.length; at += 4) {
    const start = end + numbers[at];
    end = start + numbers[at + 1];
    bars.push({ start, end, node: numbers[at + 2], text: numbers[at + 3] });
  }
  return bars;
}

/** Each row has `items` with a start and an end, in order, and `tip` to describe one. */
function timelineRows() {
  const rows = [];
  const add = (gap, height, row) => {
    const last = rows.at(-1);
    rows.push({ ...row, height, top: (last ? last.top + last.height : AXIS_HEIGHT) + gap });
  };

  const stretches = [];
  for (const [start, end, group] of profile.phases) {
    if (stretches.at(-1)?.group === group) stretches.at(-1).end = end;
    else stretches.push({ start, end, group, odd: stretches.length % 2 });
  }
  const tip = ({ group }) => groupLines(profile.groups[group]);
  add(2, 16, { kind: "groups", label: "Groups", items: stretches, tip });

  profile.lanes.forEach(({ npc, engine, bars }, place) => {
    const name = profile.engines[engine];
    const first = place === 0 || npc !== profile.lanes[place - 1].npc;
    add(first ? 6 : 1, npc === null ? 13 : 10, {
      kind: "engine",
      engine,
      label: name,
      owner: first && npc !== null ? `NPC ${npc}` : "",
      items: decodeBars(bars),
      tip: (bar) => [
        profile.nodes[bar.node].name || "(no node)",
        profile.texts[bar.text] ?? "Several short instructions, drawn as one",
        `${npc === null ? "" : `NPC ${npc}, `}${name}: ${count(bar.end - bar.start)} cycles, ` +
          `from ${count(bar.start)}`,
      ],
    });
  });

  const capacities = { DDR: 0, LLB: profile.card.llb_bytes, L1: profile.card.l1_bytes };
  Object.entries(capacities).forEach(([label, capacity], place) => {
    const items = profile.phases.map(([start, end, , ...held]) => ({ start, end, bytes: held[place] }));
    const peak = items.reduce((most, item) => Math.max(most, item.bytes), 0);
    const limit = capacity ? ` of ${size(capacity)}` : "";
    add(place ? 4 : 10, 30, {
      kind: "memory",
      label,
      items,
      peak,
      full: Math.max(capacity, peak, 1),
      tip: ({ bytes }) => [`Tensors in ${label}`, size(bytes) + limit, `Peak: ${size(peak)}`],
    });
  });
  return rows;
}

class Timeline {
  constructor(canvas) {
    this.canvas = canvas;
    this.rows = timelineRows();
    this.cycles = Math.max(profile.phases.at(-1)?.[1] ?? 0, MIN_CYCLES);
    this.height = this.rows.at(-1).top + this.rows.at(-1).height + 2;
    canvas.style.height = `${this.height}px`;
    this.reset();
  }

  get span() {
    return this.end - this.start;
  }

  get plotWidth() {
    return Math.max(this.canvas.clientWidth - GUTTER, 1);
  }

  cycleAt(event) {
    const x = event.clientX - this.canvas.getBoundingClientRect().left - GUTTER;
    return this.start + (x / this.plotWidth) * this.span;
  }

  show(start, span) {
    span = clamp(span, MIN_CYCLES, this.cycles);
    this.start = clamp(start, 0, this.cycles - span);
    this.end = this.start + span;
    byId("view").textContent = `Cycles ${count(this.start)} to ${count(this.end)}`;
    this.draw();
    if (this.pointer) showTip(this.pointer, this.tipAt(this.pointer));
  }

  reset() {
    this.nodes = undefined;
    byId("selection").textContent = "";
    this.show(0, this.cycles);
  }

  pan(cycles) {
    this.show(this.start + cycles, this.span);
  }

  zoom(factor, around = this.start + this.span / 2) {
    const span = clamp(this.span * factor, MIN_CYCLES, this.cycles);
    this.show(around - ((around - this.start) * span) / this.span, span);
  }

  /** Zoom to a group, or to some nodes, whose instructions then stand out. */
  reveal(name, { group, nodes }) {
    const wanted = nodes && new Set(nodes);
    const isWanted = (item) => (wanted ? wanted.has(item.node) : item.group === group);
    const items = this.rows.flatMap((row) => (row.kind === "memory" ? [] : row.items.filter(isWanted)));
    if (items.length) {
      const start = items.reduce((least, item) => Math.min(least, item.start), Infinity);
      const span = items.reduce((most, item) => Math.max(most, item.end), 0) - start;
      this.nodes = wanted;
      this.show(start - span * 0.05, span * 1.1);
    } else this.reset();
    const absent = profile.is_cut ? "The timeline ends before it runs." : "It is too short to draw.";
    byId("selection").textContent = `${name || "(no node)"}${items.length ? "" : `: ${absent}`}`;
    this.opener = document.activeElement;
    this.pointer = null; // The page scrolls away under it.
    this.canvas.closest("section").scrollIntoView();
    this.canvas.focus({ preventScroll: true });
    showTip(null, null);
  }

  tipAt(event) {
    const y = event.clientY - this.canvas.getBoundingClientRect().top;
    const row = this.rows.find(({ top, height }) => top <= y && y <= top + height);
    const [cycle, pixel] = [this.cycleAt(event), this.span / this.plotWidth];
    if (!row || cycle < this.start) return null;
    const place = firstAfter(row.items, cycle);
    const near = [row.items[place], row.items[place - 1]].find(
      (item) => item && item.start - pixel <= cycle && cycle <= item.end + pixel,
    );
    return near ? row.tip(near) : null;
  }

  draw() {
    const { canvas } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = this.height * devicePixelRatio;
    const style = getComputedStyle(canvas);
    this.pen = canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = `10px ${style.fontFamily}`;
    this.pen.textBaseline = "middle";
    this.use = (colour, alpha = 1) => {
      this.pen.fillStyle = style.getPropertyValue(`--${colour}`);
      this.pen.globalAlpha = alpha;
    };
    this.drawAxis();
    for (const row of this.rows) {
      this.drawLabel(row);
      if (row.kind === "groups") this.drawGroups(row);
      else if (row.kind === "engine") this.drawEngine(row);
      else this.drawMemory(row);
    }
  }

  write(text, x, y, colour, align = "left") {
    this.use(colour);
    this.pen.textAlign = align;
    this.pen.fillText(text, x, y + 0.5);
  }

  /** Each item in view, with its left edge and width in pixels. */
  *visible({ items }) {
    const scale = this.plotWidth / this.span;
    for (let at = firstAfter(items, this.start); items[at]?.start < this.end; at++) {
      const start = Math.max(items[at].start, this.start);
      const width = (Math.min(items[at].end, this.end) - start) * scale;
      yield [items[at], GUTTER + (start - this.start) * scale, width];
    }
  }

  drawAxis() {
    const rough = (this.span * 110) / this.plotWidth;
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = Math.max(1, power * [1, 2, 5, 10].find((each) => each * power >= rough));
    this.write("cycles", GUTTER - 8, 8, "faint", "right");
    for (let cycle = Math.ceil(this.start / step) * step; cycle < this.end; cycle += step) {
      const x = GUTTER + ((cycle - this.start) / this.span) * this.plotWidth;
      this.use("line");
      this.pen.fillRect(Math.round(x), 2, 1, this.height);
      if (x + 64 < GUTTER + this.plotWidth) this.write(count(cycle), x + 4, 8, "faint");
    }
  }

  drawLabel({ kind, label, owner, engine, peak, top, height }) {
    const middle = top + height / 2;
    this.use("track");
    this.pen.fillRect(GUTTER, top, this.plotWidth, height);
    if (owner) this.write(owner, 0, middle + height + 1, "text");
    if (kind !== "memory") return this.write(label, GUTTER - 8, middle, engine ?? "text", "right");
    this.write(label, 0, middle, "text");
    this.write(`peak ${size(peak)}`, GUTTER - 8, middle, "faint", "right");
  }

  drawGroups(row) {
    for (const [{ group, odd }, x, width] of this.visible(row)) {
      const { name } = profile.groups[group];
      this.use("memory", odd ? 0.45 : 0.22);
      this.pen.fillRect(x, row.top, width, row.height);
      const label = width > 70 ? name : name.split(" ")[1];
      if (width > 7 * label.length + 2) {
        this.write(label, x + width / 2, row.top + row.height / 2, "text", "center");
      }
    }
  }

  isDimmed(bar) {
    return this.nodes !== undefined && !this.nodes.has(bar.node);
  }

  /** A pixel's shade is the share of it that is busy, so a distant view shows the true load. */
  drawEngine(row) {
    const load = new Float32Array(Math.ceil(GUTTER + this.plotWidth) + 1);
    const wide = [];
    for (const [bar, x, width] of this.visible(row)) {
      const weight = this.isDimmed(bar) ? 0.2 : 1;
      for (let pixel = Math.floor(x); pixel < x + width; pixel++) {
        load[pixel] += weight * (Math.min(pixel + 1, x + width) - Math.max(pixel, x));
      }
      if (width > 8) wide.push([bar, x, width]);
    }
    this.use(row.engine);
    load.forEach((share, pixel) => {
      this.pen.globalAlpha = clamp(share, 0.08, 1);
      if (share) this.pen.fillRect(pixel, row.top, 1, row.height);
    });
    for (const [bar, x, width] of wide) {
      this.use("panel", 0.6);
      this.pen.fillRect(x, row.top, 1, row.height);
      if (width < 70) continue;
      const name = shortened(profile.nodes[bar.node].name, Math.floor(width / 6.5));
      this.write(name, x + 4, row.top + row.height / 2, this.isDimmed(bar) ? "text" : `on-${row.engine}`);
    }
  }

  drawMemory(row) {
    const floor = row.top + row.height;
    this.pen.beginPath();
    for (const [{ bytes }, x, width] of this.visible(row)) {
      const height = (row.height * bytes) / row.full;
      this.pen.rect(x, floor - height, width, height);
    }
    this.use("memory", 0.8);
    this.pen.fill();
  }
}
