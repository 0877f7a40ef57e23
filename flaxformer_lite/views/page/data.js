// What the page was given, and how its texts and numbers are shown.
const $ = id => document.getElementById(id);
const data = JSON.parse($("data").textContent), config = data.config, labels = data.labels;
const range = count => [...Array(count).keys()];
const percent = share => `${share >= 0.0995 || share === 0 ? Math.round(100 * share) : (100 * share).toFixed(1)}%`;
// Controls get a picture, and so does a token that is only spaces. An accent without its letter gets a ring.
const spelt = text => text
  .replace(/[\x00-\x1f]/g, c => c === "\n" ? "↵" : String.fromCharCode(0x2400 + c.charCodeAt(0)))
  .replace(/\p{Cf}|\p{Cc}/gu, c => `⟨U+${c.codePointAt(0).toString(16).toUpperCase()}⟩`)
  .replace(/^\p{M}/u, "◌$&")
  .replace(/^\s+$/, spaces => "␣".repeat(spaces.length)) || "∅";
const spoken = text => /^ +$/.test(text) ? (text.length > 1 ? `${text.length} spaces` : "space") : text === "\n" ? "line break" : spelt(text).trim();
// Text that runs from right to left is isolated, so that it reorders neither the sentence around it nor a byte's name within it.
const isolated = text => /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u.test(text)
  ? `\u2068${text.replace(/(\\x[0-9a-f]{2})+|⟨U\+\w+⟩/g, "\u2066$&\u2069")}\u2069` : text;
const visible = text => isolated(spelt(text));
const quoted = text => `“${isolated(spelt(text).trim())}”`;

// All text enters the page through textContent, so none of it is ever markup.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), {textContent: text, className}));
}
const colours = {};
const colourOf = name => colours[name] ??= getComputedStyle(document.body).getPropertyValue(`--${name}`).split(",").map(Number);
// Black or white, whichever stands out more, so that the contrast is never below 4.5.
function shade(node, amount, colour = "blue") {
  const mixed = colourOf(colour).map((value, i) => Math.round(colourOf("ground")[i] + (value - colourOf("ground")[i]) * Math.min(amount, 1)));
  const [red, green, blue] = mixed.map(value => value <= 10 ? value / 3294 : ((value / 255 + 0.055) / 1.055) ** 2.4);
  node.style.background = `rgb(${mixed})`;
  node.style.color = 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.179 ? "#000" : "#fff";
}
function unpacked(array) {
  if (!array.values) {
    const bytes = Uint8Array.from(atob(array.bytes), c => c.charCodeAt(0));
    array.values = array.coarse ? Float32Array.from(bytes, byte => (byte / 255) ** 2) : new Float32Array(bytes.buffer);
  }
  return array.values;
}
// The last axis of a tapped array, at the given places along the others. Null if it was not tapped.
function row(name, ...places) {
  const array = data.arrays[name];
  if (!array) return null;
  const start = places.reduce((sum, place, axis) => sum * array.shape[axis] + place, 0), size = array.shape.at(-1);
  return unpacked(array).subarray(start * size, (start + 1) * size);
}

// A translator's decoder reads one token while it writes the next. Its queries go by the one being written.
const views = [
  labels.written && {name: "Translation to source", stack: "decoder", sublayer: "cross_attention", keys: labels.encoder},
  labels.decoder && {name: "Decoder", stack: "decoder", sublayer: "attention", keys: labels.decoder},
  labels.encoder && {name: "Encoder", stack: "encoder", sublayer: "attention", keys: labels.encoder},
].filter(Boolean);
for (const each of views) {
  each.layers = data.layers[each.stack].length;
  each.writes = each.stack === "decoder" && Boolean(labels.written);
  each.queries = each.writes ? labels.written : labels[each.stack];
  each.tap = layer => `${each.stack}.${layer}.${each.sublayer}`;
  each.mixer = layer => each.sublayer === "attention" ? data.layers[each.stack][layer].mixer : "attention";
  each.weighs = layer => Boolean(data.arrays[`${each.tap(layer)}.weights`]);
  each.heads = range(each.layers).filter(each.weighs).flatMap(layer => range(config.heads).map(head => [layer, head]));
  each.tapped = each.heads.length > 0;
}
const state = {view: views[0], layer: 0, head: 0, mean: false, query: 0, key: 0, pointer: null};

const thisLayer = () => data.layers[state.view.stack][state.layer];
const hasMap = () => state.mean || state.view.weighs(state.layer);
// Layers without attention weights: each one's name, and what stands in place of its map.
const MIXERS = {
  attention: ["your part", "No attention weights", "This layer has its own attention part, which does not pass its weights to tap."],
  delta: ["delta rule", "The delta rule", "This layer does not look back at tokens. Each head keeps one matrix, which every token writes to and reads from."],
  convolution: ["convolution", "A short convolution", `This layer mixes each token with the ${config.convolution_size - 1} before it, by weights that depend only on the distance.`],
  own: ["your mixer", "A mixer of your own", "This layer carries a state from token to token, in place of attention."],
};

function isSeen(view, layer, query, key) {
  const layers = layer === null ? data.layers[view.stack] : [data.layers[view.stack][layer]];
  return view.sublayer === "cross_attention" || layers.some(each => each.parts.includes("attention")
    || (view.stack === "encoder" || key <= query) && Math.abs(query - key) < (each.window ?? Infinity));
}
const headWeights = (view, [layer, head], query) => row(`${view.tap(layer)}.weights`, head, query);
function weights(query) {
  const view = state.view;
  if (!state.mean) return headWeights(view, [state.layer, state.head], query);
  view.means ??= view.queries.map((_, i) => {
    const sum = new Float32Array(view.keys.length);
    for (const pair of view.heads) headWeights(view, pair, i).forEach((weight, j) => { sum[j] += weight / view.heads.length; });
    return sum;
  });
  return view.means[query];
}
const firstKey = () => $("hide").checked && state.view.keys.length > 1 ? 1 : 0;
function peak(rows) {
  let most = 1e-9;
  for (const values of rows) for (let key = firstKey(), count = values.length; key < count; key++) if (values[key] > most) most = values[key];
  return most;
}
const meanOver = (queries, value) => queries.reduce((sum, query) => sum + value(query), 0) / (queries.length || 1);
