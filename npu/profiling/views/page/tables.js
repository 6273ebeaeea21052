// The sums of the whole run, and the costs of each node or group.

const MAX_ROWS = 500;

const tableRow = (tag, ...cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));

function drawTotals({ cycles, busy, overlapped, bytes }) {
  byId("engines").append(tableRow("th", "Engine", "", "Cycles", "Busy", "Overlapped"));
  for (const [engine, name] of Object.entries(profile.engines)) {
    const part = (length, attributes) => {
      const bar = html("div", attributes);
      bar.style.width = `${(100 * length) / (cycles || 1)}%`;
      bar.style.background = `var(--${engine})`;
      return bar;
    };
    const [all, shared] = [busy[engine], overlapped[engine]];
    const meter = html("div", { class: "meter" }, part(shared, {}), part(all - shared, { class: "alone" }));
    byId("engines").append(tableRow("td", name, meter, count(all), percent(all, cycles), percent(shared, all)));
  }
  byId("links").append(tableRow("th", "Link", "Bytes", "Mean rate"));
  for (const [link, name] of Object.entries(profile.links)) {
    const rate = (bytes[link] * profile.card.frequency_mhz) / 1000 / (cycles || 1);
    byId("links").append(tableRow("td", name, size(bytes[link]), `${rate.toFixed(1)} GB/s`));
  }
}

function drawCosts(table, timeline) {
  const columns = [
    ["Card cycles", (row) => row.cycles, count],
    ...Object.entries(profile.engines).map(([key, name]) => [name, (row) => row.busy[key], count]),
    ["DDR", ddrBytes, size],
    ["LLB", (row) => row.bytes.from_llb + row.bytes.to_llb, size],
    ["Host time", (row) => row.host_ns, duration],
  ];
  let [sorted] = columns;
  const hasLoops = profile.groups.some((group) => group.runs > 1);
  if (hasLoops) columns.splice(1, 0, ["Runs", (row) => row.runs ?? 0, (runs) => (runs ? count(runs) : "–")]);
  if (!profile.operators.length) byId("by").lastChild.remove();

  function heading(column) {
    const button = html("button", {}, column[0]);
    button.addEventListener("click", () => {
      sorted = column;
      draw();
      table.querySelector("[aria-sort] button").focus();
    });
    return html("th", column === sorted ? { "aria-sort": "descending" } : {}, button);
  }

  function draw() {
    const [by, wanted] = [byId("by").value, byId("filter").value.toLowerCase()];
    const names = (row) => [row.name, ...(row.tensors ?? []).map((tensor) => tensor.origin)];
    const found = [...profile[by].entries()]
      .filter(([, row]) => names(row).some((name) => name.toLowerCase().includes(wanted)))
      .sort(([, a], [, b]) => sorted[1](b) - sorted[1](a));
    const rows = found.slice(0, MAX_ROWS).map(([place, row]) => {
      const label = row.name || "(no node)";
      const lines = () => (row.tensors ? groupLines(row) : row.nodes && [label, counted(row.nodes.length, "node")]);
      const wanted = row.tensors ? { group: place } : { nodes: row.nodes ?? [place] };
      const name = asButton(html("div", {}, label), label, lines, () => timeline.reveal(label, wanted));
      const line = tableRow("td", name, ...columns.map(([, value, format]) => format(value(row))));
      line.addEventListener("click", (event) => {
        if (event.target === name) return;
        name.focus({ preventScroll: true });
        name.click();
      });
      return line;
    });
    const title = `${count(rows.length)} of ${count(profile[by].length)} ${by}`;
    table.replaceChildren(
      html("thead", {}, html("tr", {}, html("th", {}, title), ...columns.map(heading))),
      html("tbody", {}, ...rows),
    );
    table.parentElement.scrollTop = 0;
  }

  byId("by").addEventListener("change", draw);
  byId("filter").addEventListener("input", draw);
  // After Back, a browser restores the controls' values late, and sends them no event.
  addEventListener("pageshow", (event) => event.persisted || setTimeout(draw));
  draw();
}
