// The profile, and what every view needs to show it. Strings only ever become text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const profile = JSON.parse(byId("data").textContent);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(byId("graph").namespaceURI, tag), attributes, children);

function scaled(value, base, units) {
  let step = 0;
  while (step < units.length - 1 && value >= base ** (step + 1)) step++;
  const number = value / base ** step;
  return `${number >= 100 ? Math.round(number) : Number(number.toPrecision(3))} ${units[step]}`;
}

const count = (value) => Math.round(value).toLocaleString("en-US");
const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const duration = (ns) => scaled(ns, 1000, ["ns", "µs", "ms", "s"]);
const cardTime = (cycles) => duration((cycles * 1000) / profile.card.frequency_mhz);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const shortened = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

const ddrBytes = ({ bytes }) =>
  bytes.weights_from_ddr + bytes.activations_from_ddr + bytes.activations_to_ddr;
const teraOps = (macsPerCycle) => (2 * macsPerCycle * profile.card.frequency_mhz) / 1e6;

const splitOf = (group) =>
  group.split_factor > 1 ? `in ${group.split_factor} along ${group.split_axis}` : "whole";

const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

function groupLines(group) {
  const busy = Object.entries(profile.engines).map(
    ([engine, name]) => `${name} ${percent(group.busy[engine], group.cycles)}`,
  );
  const names = [...new Set(group.tensors.map((tensor) => tensor.origin))];
  return [
    `${group.name}, ${splitOf(group)}${group.runs > 1 ? `, run ${counted(group.runs, "time")}` : ""}`,
    ...(names.length > 4 ? [names[0], `… ${names.length - 2} more …`, names.at(-1)] : names),
    `Card (modelled): ${cardTime(group.cycles)}, ${size(ddrBytes(group))} through DDR`,
    busy.join(", "),
    `Host (measured): ${duration(group.host_ns)}`,
  ];
}

function showTip(event, lines) {
  const tip = byId("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines.map((line) => html("div", {}, line)));
  const beside = (at, extent, limit) => (at + 14 + extent > limit ? at - 14 - extent : at + 14);
  tip.style.left = tip.style.top = "0"; // Near an edge it would wrap, and so be measured wrongly.
  const { offsetWidth, offsetHeight } = tip;
  tip.style.left = `${Math.max(0, beside(event.clientX, offsetWidth, innerWidth))}px`;
  tip.style.top = `${Math.max(0, beside(event.clientY, offsetHeight, innerHeight))}px`;
}

function withTip(element, lines) {
  element.addEventListener("pointermove", (event) => showTip(event, lines(event)));
  element.addEventListener("pointerleave", (event) => showTip(event, null));
  return element;
}

/** Make it a button for the mouse and the keyboard. `lines` describes it, as for `withTip`. */
function asButton(element, label, lines, action) {
  filled(element, { tabindex: 0, role: "button", "aria-label": label }, []);
  element.addEventListener("click", action);
  element.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    action();
  });
  element.addEventListener("focus", () => {
    if (!element.matches(":focus-visible")) return;
    const { left, bottom } = element.getBoundingClientRect();
    showTip({ clientX: left, clientY: bottom }, lines());
  });
  element.addEventListener("blur", (event) => showTip(event, null));
  return withTip(element, lines);
}
