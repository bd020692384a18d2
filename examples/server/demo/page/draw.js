// What both views draw with. Text only ever goes into textContent, so it is never read as markup.

export const OUT_OF_REACH = "The server is out of reach. This message goes when it is back.";

export const element = id => document.getElementById(id);

export function shape(parent, tag, attributes, text = "") {
  const node = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// Empties a chart and returns its width.
export function clear(svg, height) {
  svg.replaceChildren();
  svg.setAttribute("height", height);
  return svg.clientWidth;
}

// A screen reader speaks each change of a status or an alert, so the same text is not written twice.
export function announce(id, text) {
  if (element(id).textContent !== text) element(id).textContent = text;
}

export function showProblem(id, text) {
  announce(id, text);
  element(id).hidden = !text;
}

// The smallest of 1, 2, 5, 10, 20 and so on that divides `span` into at most `parts`.
export function roundStep(span, parts) {
  const power = 10 ** Math.floor(Math.log10(span / parts));
  return [1, 2, 5, 10].map(factor => factor * power).find(step => step * parts >= span);
}

const HEIGHT = 132;
const MARGIN = { left: 36, right: 14, top: 10, bottom: 20 };

// Draws values against seconds. Each series has a `style`, which is its CSS classes, and `values`, one
// for each of `times`. A series with a `base` is the area between that and its values.
export function timeChart(svg, { times, span, top, series }) {
  const right = clear(svg, HEIGHT) - MARGIN.right, bottom = HEIGHT - MARGIN.bottom;
  const x = seconds => MARGIN.left + seconds / span * (right - MARGIN.left);
  const y = value => bottom - value / top * (bottom - MARGIN.top);

  const axis = shape(svg, "g", { class: "axis" });
  for (let value = 0; value <= top; value += Math.max(1, roundStep(top, 5))) {
    shape(axis, "line", { x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) });
    shape(axis, "text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, value);
  }
  for (let seconds = 0; seconds <= span; seconds += roundStep(span, 6)) {
    shape(axis, "text", { x: x(seconds), y: HEIGHT - 4, "text-anchor": "middle" }, `${seconds} s`);
  }

  const points = values => values.map((value, index) => `${x(times[index]).toFixed(1)},${y(value).toFixed(1)}`);
  for (const { style, values, base } of series) {
    const outline = [...points(values), ...points(base ?? []).reverse()];
    shape(svg, base ? "polygon" : "polyline", { class: style, points: outline.join(" ") });
  }
}
