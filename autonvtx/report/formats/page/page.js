"use strict";

function duration(nanoseconds) {
  const units = [[1e9, "s"], [1e6, "ms"], [1e3, "us"]];
  const [scale, unit] = units.find(([size]) => nanoseconds >= size) ?? [1, "ns"];
  return `${Number((nanoseconds / scale).toPrecision(3))} ${unit}`;
}

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function setUpHeatMap(root) {
  const { ranks, steps, layers, shown } = JSON.parse(root.querySelector("script").textContent);
  const [select, cells] = [root.querySelector("select"), root.querySelector(".cells")];
  root.style.setProperty("--row", ranks.length > 16 ? "13px" : "22px");
  for (const rank of ranks) add(root.querySelector(".ranks"), "div", { textContent: rank, title: rank });
  for (const { name } of layers) add(select, "option", { textContent: name, selected: name === shown });

  function draw() {
    const { times, top } = layers[select.selectedIndex];
    root.querySelector(".top").textContent = duration(top);
    cells.replaceChildren();
    times.forEach((row, rank) => {
      const line = add(cells, "div");
      row.forEach((time, step) => {
        const title = `${ranks[rank]}, ${steps[step]}: ${time < 0 ? "not recorded" : duration(time)}`;
        const cell = add(line, "b", { title, className: time < 0 ? "absent" : "" });
        cell.style.setProperty("--heat", `${Math.min(100, (100 * time) / (top || 1))}%`);
      });
    });
  }
  select.addEventListener("change", draw);
  draw();
}

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const cell = (row) => row.cells[header.cellIndex];
  const numeric = body.rows.length > 0 && "value" in cell(body.rows[0]).dataset;
  const before = header.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : numeric;
  const compare = numeric
    ? (a, b) => cell(a).dataset.value - cell(b).dataset.value
    : (a, b) => cell(a).textContent.localeCompare(cell(b).textContent, "en", { numeric: true });
  body.append(...[...body.rows].sort((a, b) => (descending ? compare(b, a) : compare(a, b))));
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
}

document.querySelectorAll(".heat").forEach(setUpHeatMap);
for (const header of document.querySelectorAll("#ranges th")) {
  header.addEventListener("click", () => sortBy(header));
}
