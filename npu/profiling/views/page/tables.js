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

  function heading(column) {
    const button = html("button", {}, column[0]);
    button.addEventListener("click", () => {
      sorted = column;
      draw();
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
      const line = tableRow("td", row.name, ...columns.map(([, value, format]) => format(value(row))));
      line.addEventListener("click", () => timeline.reveal(row.tensors ? { group: place } : { node: place }));
      withTip(line.firstChild, () => (row.tensors ? groupLines(row) : [row.name]));
      return line;
    });
    const title = `${count(rows.length)} of ${count(profile[by].length)} ${by}`;
    table.replaceChildren(
      html("thead", {}, html("tr", {}, html("th", {}, title), ...columns.map(heading))),
      html("tbody", {}, ...rows),
    );
  }

  byId("by").addEventListener("change", draw);
  byId("filter").addEventListener("input", draw);
  draw();
}
