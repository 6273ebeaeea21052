// Fills in the page.

function drawHeader({ model, precision, level, card, inputs, usage, clock }) {
  document.title = `Profile of ${model}`;
  byId("model").textContent = model;
  const listed = (title, some) =>
    some.length ? `${title}: ${some.map(({ name, shape }) => `${name} [${shape}]`).join(", ")}. ` : "";
  const given = listed("Given", inputs.filter((each) => !each.made_up));
  const madeUp = listed("Made up", inputs.filter((each) => each.made_up));
  const cluster = `one ${card.product} cluster at ${card.frequency_mhz} MHz`;
  byId("about").append(`${precision}, -O${level}, ${cluster}`, html("br", {}), given + madeUp);
  const threads = counted(profile.host_threads, "thread");
  const busiest = `${profile.engines[usage.busiest]} ${percent(usage.busy[usage.busiest], usage.cycles)}`;
  for (const [term, value] of [
    [`Card (${clock})`, cardTime(usage.cycles)],
    ["Busiest engine", busiest],
    ["Through DDR", size(ddrBytes(usage))],
    [`Host (measured), ${threads}`, duration(profile.host_ns)],
  ]) {
    byId("headline").append(html("div", {}, html("dt", {}, term), html("dd", {}, value)));
  }
  for (const badge of document.querySelectorAll(".card-clock")) badge.textContent = `card: ${clock}`;
}

drawHeader(profile);
const timeline = new Timeline(byId("timeline"));
addControls(timeline);
byId("cut").hidden = !profile.is_cut;
byId("drawn").textContent = percent(timeline.cycles, profile.usage.cycles);
drawTotals(profile.usage);
addRoofline(byId("roofline"), timeline);
drawGraph(byId("graph"), timeline);
drawCosts(byId("costs"), timeline);
