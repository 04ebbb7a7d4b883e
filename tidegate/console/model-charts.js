// A model's three charts.

import { Chart } from "./chart.js";
import { byId } from "./dom.js";
import { number, span } from "./format.js";

const capacity = new Chart(
  byId("capacity"),
  [
    { label: "Ready", colour: "teal", fill: true, stepped: true },
    { label: "Demand", colour: "amber" },
    { label: "Forecast", colour: "violet", dashed: true },
  ],
  { height: 150, whole: true },
);
const latency = new Chart(
  byId("latency"),
  [
    { label: "Median", colour: "teal" },
    { label: "p95", colour: "violet" },
    { label: "Queued p95", colour: "amber" },
    { label: "Target", colour: "red", dashed: true },
  ],
  { height: 120, least: 0.1, format: span },
);
const queue = new Chart(
  byId("queue"),
  [
    { label: "Interactive", colour: "violet", fill: true },
    { label: "Standard", colour: "teal", fill: true },
    { label: "Batch", colour: "amber", fill: true },
  ],
  { height: 120, least: 2, whole: true, format: (value) => number(value, 1) },
);

export function drawCharts({ series: s, target_s }) {
  capacity.draw(s.time, s.ready, s.demand, s.forecast);
  latency.draw(
    s.time,
    s.first_token_p50_s,
    s.first_token_p95_s,
    s.queue_wait_p95_s,
    s.time.map(() => target_s),
  );
  queue.draw(s.time, s.queued_interactive, s.queued_standard, s.queued_batch);
}
