"use strict";
// Text reaches the page only as text nodes, never as markup.
const getElement = (id) => document.getElementById(id);
const { features, languages, store } = JSON.parse(getElement("data").textContent);
// `sae` is set only where several SAEs read one layer.
const formatKey = ({ layer, sae }, feature) => `L${layer}.${feature}${sae === undefined ? "" : `.${sae}`}`;
const featuresByKey = new Map();
const loadLabels = () => JSON.parse(localStorage.getItem(store) ?? "{}");
let labels = loadLabels();
let visibleFeatures = [];

const getPeakSpan = (spans) => spans.reduce((best, span) => (span[1] > best[1] ? span : best), ["", 0]);
const formatTokens = (tokens) => (tokens.length ? `(${tokens.map((token) => JSON.stringify(token)).join(", ")})` : "");
const formatPercent = (rate) => `${Number((100 * rate).toPrecision(2))}%`;

for (const feature of features) {
  feature.key = formatKey(feature, feature.feature);
  const examples = [...feature.top, ...feature.pairs.flat()];
  const peakTokens = [...feature.tokens, ...examples.map((spans) => getPeakSpan(spans)[0])];
  feature.peaks = [...new Set(peakTokens.map((token) => token.trim() || JSON.stringify(token)))];
  feature.searchText = [feature.key, ...feature.peaks, ...feature.promotes].join(" ").toLowerCase();
  featuresByKey.set(feature.key, feature);
}

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}
const createMutedText = (text) => createElement("span", { className: "muted" }, text);
const createHint = (text) => createElement("p", { className: "muted" }, text);
const createSection = (title, ...children) => createElement("section", {}, createElement("h3", {}, title), ...children);
const getCurrentFeature = () => featuresByKey.get(location.hash.slice(1)) ?? features[0];

function renderExample(spans, maximum) {
  const pieces = spans.map(([text, value]) => {
    if (!value) return text;
    const mark = createElement("mark", { title: String(value) }, text);
    mark.style.setProperty("--strength", 0.12 + 0.68 * Math.min(value / (maximum || value), 1));
    return mark;
  });
  return createElement("div", { className: "example" }, createMutedText(getPeakSpan(spans)[1].toFixed(1)), createElement("span", {}, ...pieces));
}

function renderHistogram({ histogram: counts, maximum }) {
  const maxHeight = Math.sqrt(Math.max(...counts, 1));
  const bars = counts.map((count) =>
    createElement("div", { title: `${count} tokens`, style: `height: ${(100 * Math.sqrt(count)) / maxHeight}%` }));
  const ends = createElement("div", { className: "ends" }, createMutedText("0"), createMutedText("heights are square roots"), createMutedText(maximum.toFixed(1)));
  return createSection("Activations", createHint("Token counts by activation, where it fires."), createElement("div", { className: "histogram" }, ...bars), ends);
}

function renderNeighbour(origin, [feature, cosine, tokens]) {
  const key = formatKey(origin, feature);
  const link = featuresByKey.has(key) ? { href: `#${key}` } : { title: "Not on this page: name it in --config.features" };
  return createElement(link.href ? "a" : "span", { className: "chip", ...link }, `${feature} ${formatTokens(tokens.slice(0, 2))} `, createMutedText(cosine.toFixed(2)));
}

function showFeature() {
  const feature = getCurrentFeature();
  const renderExamples = (list) => list.map((spans) => renderExample(spans, feature.maximum));
  const label = createElement("input", { id: "label", placeholder: "Your label", ariaLabel: "Label", value: labels[feature.key] ?? "" });
  label.oninput = () => {
    // Reload from storage, since another tab may have added labels.
    labels = { ...loadLabels(), [feature.key]: label.value };
    localStorage.setItem(store, JSON.stringify(labels));
    showList();
  };
  const facts = [`fires on ${formatPercent(feature.rate)} of tokens`, `maximum activation ${feature.maximum.toFixed(1)}`];
  if (feature.r !== null) facts.push(`correlation r = ${feature.r.toFixed(2)} between ${languages.join(" and ")} translations`);
  const promoted = feature.promotes.map((token) => createElement("span", { className: "chip" }, token.replaceAll("\n", "↵")));
  const nearest = feature.nearest.map((other) => renderNeighbour(feature, other));
  const pairs = feature.pairs.map((sides) => createElement("div", { className: "pair" }, ...renderExamples(sides)));
  const step = 100 / feature.bands.length;
  const groups = [
    ["Translations", pairs],
    ["Strongest examples", renderExamples(feature.top)],
    ...feature.bands.map((band, n) => [`Random examples at ${100 - step * (n + 1)} to ${100 - step * n}% of the maximum`, renderExamples(band)]),
  ];
  getElement("feature").replaceChildren(
    createElement("h2", {}, createElement("a", { href: `#${feature.key}` }, `Feature ${feature.feature} ${formatTokens(feature.tokens.slice(0, 3))}`), " ", createMutedText(`layer ${feature.site}`)),
    createElement("p", {}, facts.join(" · "), ...(feature.neuronpedia ? [" · ", createElement("a", { href: feature.neuronpedia, rel: "noreferrer" }, "Neuronpedia")] : [])),
    label,
    createElement("div", { className: "cards" }, renderHistogram(feature), createSection("Promotes", createHint("Tokens whose logits its decoder row raises most."), ...promoted)),
    ...groups.filter(([, rows]) => rows.length).map(([title, rows]) => createSection(title, ...rows)),
    createSection("Nearest features", createHint("By the cosine between decoder rows."), ...nearest),
  );
  document.querySelector("main").scrollTop = 0;
  showList();
  getElement("list").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
}

function showList() {
  const [query, layer, order] = ["search", "layer", "sort"].map((id) => getElement(id).value.trim().toLowerCase());
  const matchesQuery = (feature) => `${feature.searchText} ${labels[feature.key] ?? ""}`.toLowerCase().includes(query);
  visibleFeatures = features.filter((feature) => matchesQuery(feature) && (!layer || feature.site.toLowerCase() === layer));
  if (order) visibleFeatures.sort((a, b) => (order === "feature" ? 1 : -1) * (a[order] - b[order]));
  const rows = visibleFeatures.map((feature) =>
    createElement(
      "a",
      { href: `#${feature.key}`, ariaCurrent: feature === getCurrentFeature() ? "true" : null },
      createMutedText(feature.key),
      createElement("span", {}, labels[feature.key] || feature.peaks.slice(0, 5).join(" · ")),
      createMutedText(formatPercent(feature.rate)),
    ));
  getElement("list").replaceChildren(...(rows.length ? rows : [createElement("p", {}, "No feature matches.")]));
}

function moveSelection(offset) {
  const next = visibleFeatures[Math.max(visibleFeatures.indexOf(getCurrentFeature()) + offset, 0)];
  if (next) location.hash = next.key;
}

function exportLabels() {
  const rows = Object.entries(loadLabels()).filter(([, label]) => label).map(([key, label]) => {
    const [layer, feature, sae] = key.slice(1).split(".").map(Number);
    return { layer, sae, feature, label };
  });
  const file = new Blob([JSON.stringify(rows, null, 1)], { type: "application/json" });
  createElement("a", { href: URL.createObjectURL(file), download: "labels.json" }).click();
}

const KEY_HANDLERS = {
  j: () => moveSelection(1),
  k: () => moveSelection(-1),
  ArrowDown: () => moveSelection(1),
  ArrowUp: () => moveSelection(-1),
  "/": () => getElement("search").focus(),
  e: () => getElement("label").focus(),
};

addEventListener("keydown", (event) => {
  if (event.isComposing || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select")) {
    if (event.key === "Escape" || event.key === "Enter") event.target.blur();
  } else if (Object.hasOwn(KEY_HANDLERS, event.key)) {
    event.preventDefault();
    KEY_HANDLERS[event.key]();
  }
});
addEventListener("hashchange", showFeature);
for (const id of ["search", "layer", "sort"]) getElement(id).oninput = showList;
getElement("export").onclick = exportLabels;
showFeature();
