// A chart of byte counts over the last minutes.

import { bytes } from "./show.js";

const MARGIN = { left: 62, right: 14, top: 10, bottom: 22 };

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

// `series` has a list of [seconds, value] for each CSS class. `limit` is drawn as a dashed line.
export function draw(svg, series, limit = 0) {
  const { width, height } = svg.getBoundingClientRect();
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  const all = Object.values(series).flat();
  const end = Math.max(0, ...all.map(([seconds]) => seconds));
  const minutes = Math.min(5, Math.max(1, Math.ceil(end / 60)));
  const most = Math.max(1024, limit, ...all.map(([, value]) => value));
  const step = 2 ** Math.ceil(Math.log2(most / 4));
  const top = Math.ceil(most / step) * step;
  const x = (seconds) => Math.max(left, right - (right - left) * (end - seconds) / (minutes * 60));
  const y = (value) => bottom - (bottom - MARGIN.top) * value / top;
  const level = (value, kind) =>
    shape("line", { class: kind, x1: left, x2: right, y1: y(value), y2: y(value) });

  const parts = [];
  for (let value = 0; value <= top; value += step) {
    const place = { x: left - 8, y: y(value) + 4, "text-anchor": "end" };
    parts.push(level(value, "grid"), shape("text", place, bytes(value)));
  }
  for (let ago = 0; ago <= minutes; ago++) {
    const place = { x: x(end - ago * 60), y: height - 4, "text-anchor": "middle" };
    parts.push(shape("text", place, ago ? `−${ago} min` : "now"));
  }
  if (limit) parts.push(level(limit, "limit"));
  for (const [kind, points] of Object.entries(series)) {
    if (!points.length) continue;
    const line = points.map(([seconds, value]) => `${x(seconds)},${y(value)}`).join(" ");
    const area = `${x(points[0][0])},${bottom} ${line} ${x(points.at(-1)[0])},${bottom}`;
    parts.push(shape("polygon", { class: kind, points: area }));
    parts.push(shape("polyline", { class: kind, points: line }));
  }
  svg.replaceChildren(...parts);
}
