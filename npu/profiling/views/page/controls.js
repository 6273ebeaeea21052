// The timeline's mouse, touch and keyboard controls.

function listenToPointer(timeline) {
  const { canvas } = timeline;
  const on = (type, handle) => canvas.addEventListener(type, handle, { passive: false });
  let grabbed = null;
  on("wheel", (event) => {
    if (event.deltaY > 0 && timeline.span >= timeline.cycles) return; // Let the page scroll.
    event.preventDefault();
    const pixels = event.deltaMode ? 30 : 1;
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      timeline.pan((event.deltaX * pixels * timeline.span) / timeline.plotWidth);
    } else timeline.zoom(Math.exp((event.deltaY * pixels) / 300), timeline.cycleAt(event));
  });
  on("dblclick", (event) => timeline.zoom(1 / 4, timeline.cycleAt(event)));
  on("pointerdown", (event) => {
    grabbed = timeline.cycleAt(event);
    canvas.setPointerCapture(event.pointerId);
  });
  on("lostpointercapture", () => (grabbed = null));
  on("pointermove", (event) => {
    timeline.pointer = event;
    if (grabbed !== null) timeline.pan(grabbed - timeline.cycleAt(event));
  });
  on("pointerleave", () => (timeline.pointer = null));
  withTip(canvas, (event) => timeline.tipAt(event));
}

/** The keys work anywhere on the page, except where they already mean something. */
function listenToKeys(timeline) {
  const actions = {
    "+": () => timeline.zoom(1 / 2),
    "=": () => timeline.zoom(1 / 2),
    "-": () => timeline.zoom(2),
    0: () => timeline.reset(),
    ArrowLeft: () => timeline.pan(-timeline.span / 4),
    ArrowRight: () => timeline.pan(timeline.span / 4),
    Escape: () => timeline.opener?.focus(),
  };
  document.addEventListener("keydown", (event) => {
    const taken = event.key.startsWith("Arrow") ? "input, select, .scrolls" : "input, select";
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target.closest(taken)) return;
    event.preventDefault();
    actions[event.key]();
  });
}

function addControls(timeline) {
  listenToPointer(timeline);
  listenToKeys(timeline);
  byId("reset").addEventListener("click", () => timeline.reset());
  new ResizeObserver(() => timeline.draw()).observe(timeline.canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => timeline.draw());
}
