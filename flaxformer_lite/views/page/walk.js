// The lower half of the page: one token on its way through one block, with its numbers beside each formula.
const number = value => Number.isFinite(value) ? value.toFixed(Math.abs(value) < 100 ? 2 : 0).replace("-", "−") : String(value);
const largest = (values, count) => [...values.keys()].sort((a, b) => values[b] - values[a]).slice(0, count);

function step(title, formula, why) {
  const item = add($("walk"), "li"), words = add(item, "div");
  item.dataset.step = title;
  add(words, "h3", title);
  for (const line of formula.split(",  ")) add(words, "code", line);
  add(words, "p", why, "note");
  define(words, formula);
  return add(item, "div", "", "scrolls");
}
// A sketch is a vector's length, followed by its first channels.
function vector(parent, name, sketch, key = state.query) {
  if (!sketch) return;
  const line = add(parent, "div", "", "vector"), [length, ...values] = sketch, most = Math.max(1e-9, ...values.map(Math.abs));
  Object.assign(line.dataset, {name, key, values});
  add(line, "span", name);
  const channels = add(line, "span", "", "channels");
  for (const value of values) shade(Object.assign(add(channels, "i"), {title: number(value)}), Math.abs(value) / most, value < 0 ? "orange" : "blue");
  add(line, "span", `${values.slice(0, 3).map(number).join(" ")} …`, "values");
  add(line, "span", `length ${number(length)}`, "note");
}
function table(parent, headings, lines) {
  const node = add(parent, "table", "", "numbers"), top = add(node, "tr");
  for (const text of headings) add(top, "th", text);
  return lines.map(cells => { const line = add(node, "tr"); for (const text of cells) add(line, "td", text); return line; });
}

const own = (name, layer = state.layer) => data.layers[state.view.stack][layer].parts.includes(name);
const rounded = value => +value.toPrecision(4);
const applied = (name, formula) => name ? `${name}(${formula})` : formula;
const normOf = (formula, layer) => applied(own("norm", layer) ? "your_norm" : `${config.norm}_norm`, formula);
const spelledNorm = (x, layer) => own("norm", layer) ? normOf(x, layer)
  : config.norm === "rms" ? `${x} / √(mean(${x}²) + ε) ⊙ g` : `(${x} − mean(${x})) / √(var(${x}) + ε) ⊙ g${config.bias ? " + b" : ""}`;
const linear = (input, name, hasBias = config.bias) => `${input} W_${name}${hasBias ? ` + b_${name}` : ""}`;
const updateIs = formula => `update = ${config.norm_position === "both" ? normOf(formula) : formula}`;
const inputName = tap => config.norm_position === "post" || !(thisLayer().has_norm || !tap.endsWith(".attention")) ? "x" : "h";

function aboutPositions(stack) {
  if (config.positions === "learned") return "A learned vector for the position is added, because attention alone does not know the order.";
  if (config.positions.startsWith("sinusoidal")) return "Fixed waves mark the position.";
  const layers = state.mean ? data.layers[stack].filter(each => each.mixer === "attention") : [thisLayer()];
  return "Nothing is added for the position here. " + (layers.some(each => each.mixer !== "attention") ? "This layer reads the tokens in their order, and needs no mark."
    : layers.some(each => each.rotates) ? "Queries and keys are rotated by it, further down."
    : config.positions === "relative" ? "A learned number for each distance joins the scores, further down." : "Nor is attention told of it, further down.");
}

function walkEmbedding(stack, query) {
  const adds = !["rotary", "relative", "none"].includes(config.positions);
  const [first, why] = !data.picture ? [`E[token]${config.scale_embeddings ? ` × ${rounded(Math.sqrt(config.width))}` : ""}`, "The token's row of a table."]
    : query ? [linear("patch", "patches", true), "A patch's pixels become a vector."] : ["C", "⟨class⟩ is no part of the picture, and begins as a learned vector."];
  const sum = `${first}${adds ? " + P[position]" : ""}${config.token_types ? " + T" : ""}`;
  const numbers = step("Embedding and position", `x = ${config.embedding_norm ? normOf(sum, 0) : sum}`, `${why} ${aboutPositions(stack)}`);
  vector(numbers, first, row(`${stack}.tokens.input`, query));
  if (adds) vector(numbers, "P[position]", row(`${stack}.positions.input`, query));
  vector(numbers, "x", row(`${stack}.embeddings`, query));
  if (state.layer && !state.mean) vector(numbers, `x after layer ${state.layer - 1}`, row(`${stack}.${state.layer - 1}.residual`, query));
}

function walkNorm(tap, query) {
  if (inputName(tap) === "x") return;
  const {view: {stack}, layer} = state, isParallel = config.parallel_residual && tap.endsWith("feed_forward");
  const numbers = step("Norm", `h = ${spelledNorm(isParallel ? "x_in" : "x")}`, "The vector is brought to a steady size, however much has been added to it.");
  if (isParallel) vector(numbers, "x_in", row(layer ? `${stack}.${layer - 1}.residual` : `${stack}.embeddings`, query));
  vector(numbers, "h", row(`${tap}.input`, query));
}

function residualIs() {
  const sum = own("residual") ? "your_residual(x, update)" : "x + update";
  return `x = ${config.norm_position === "post" ? normOf(sum) : sum}`;
}
function walkResidual(name, sketch) {
  const why = own("residual") ? "Your function joins the update to x." : config.norm_position === "post" ? "The update is added, and the sum is brought to a steady size."
    : "The update is added and nothing is overwritten, so later layers still have all that came before.";
  vector(step(`Residual after ${name}`, residualIs(), why), "x", sketch);
}

const listedKeys = shares => shares.length > 40 ? largest(shares, 16).sort((a, b) => a - b) : range(shares.length);
// A table that is cut ends with what it leaves out, so that its shares still add up.
function addTheRest(lines, listed, shares) {
  if (listed.length === shares.length) return;
  const line = add(lines[0].parentNode, "tr"), rest = shares.reduce((sum, share, place) => listed.includes(place) ? sum : sum + share, 0);
  add(line, "td", `the other ${shares.length - listed.length}`).colSpan = lines[0].cells.length - 1;
  shade(add(line, "td", percent(rest)), rest);
}

function walkMean(view, query) {
  const shares = weights(query), keys = listedKeys(shares);
  const numbers = step("The mean of all heads", `(Σ w) / ${view.heads.length}`, "This is the chosen row of the map. The model never computes this mean: "
    + "each head has its own query, keys and scores. Choose a head to follow the token through that head's layer.");
  const lines = table(numbers, ["key", "mean w"], keys.map(key => [visible(view.keys[key]), percent(shares[key])]));
  lines.forEach((line, i) => shade(line.lastChild, shares[keys[i]]));
  addTheRest(lines, keys, shares);
}

function walkScores(view, head, query) {
  const {layer} = state, tap = view.tap(layer), shares = row(`${tap}.weights`, head, query);
  const everyQuery = data.arrays[`${tap}.scores`].shape[1] === view.queries.length;
  const scores = everyQuery || query === Math.min(data.followed, view.queries.length - 1) ? row(`${tap}.scores`, head, everyQuery ? query : 0) : null;
  const bias = view.sublayer === "attention" && row(`${view.stack}.bias`, head, query), scale = view.sublayer === "attention" ? thisLayer().scale : config.attention_scale ?? config.head_dim ** -0.5;
  const numbers = step("Scores, scale, mask and softmax", `w = softmax(q · k × ${rounded(scale)}${bias ? " + bias" : ""} + mask)`,
    "A key scores high if it points the way the query does. The scale keeps long vectors from making the softmax all or nothing. "
    + "The mask gives −∞ to what may not be seen, and the softmax turns the rest into shares that add up to 100%.");
  const keys = listedKeys(shares), seen = key => isSeen(view, layer, query, key), shown = value => scores ? number(value) : "…";
  const lines = table(numbers, ["key", "q · k", "scaled", ...bias ? ["bias"] : [], "mask", "w"], keys.map(key =>
    [visible(view.keys[key]), shown(scores?.[key]), shown(scores?.[key] * scale), ...bias ? [number(bias[key])] : [], seen(key) ? "0" : "−∞", percent(shares[key])]));
  lines.forEach((line, i) => { shade(line.lastChild, shares[keys[i]]); line.className = seen(keys[i]) ? "" : "unseen"; });
  addTheRest(lines, keys, shares);
  if (!scores) add(numbers, "p", `For an input this long, raw scores are kept only for ${quoted(view.queries[Math.min(data.followed, view.queries.length - 1)])}.`, "note");
}

const joined = (heads, name = "head") => `[${name}₀ … ${name}${String(heads - 1).replace(/\d/g, d => "₀₁₂₃₄₅₆₇₈₉"[d])}]`;

function walkAttention(view, query) {
  const {layer} = state, head = Math.min(state.head, config.heads - 1), tap = view.tap(layer), shared = Math.floor(head / (config.heads / config.kv_heads));
  const crosses = view.sublayer === "cross_attention", h = inputName(tap), {lender, rotates} = thisLayer(), shares = row(`${tap}.weights`, head, query);
  const tops = shares ? largest(shares, 3).filter(key => shares[key] !== 0) : [crosses ? 0 : query];
  const isRotated = !crosses && rotates, then = [config.qk_norm && "brought to a steady size", isRotated && "rotated by their positions"].filter(Boolean);
  const projected = name => linear(crosses && name !== "query" ? "source" : h, name, config.bias || config.qkv_bias);
  const prepared = name => applied(isRotated && "rotate", applied(config.qk_norm && "rms_norm", projected(name)));
  const borrowed = name => lender !== null && `layer ${lender}'s ${name}`, normsValues = config.value_norm && !crosses;
  walkNorm(tap, query);
  let numbers = step(`Query and keys${crosses ? " of the source" : ""}`, `q = ${prepared("query")},  k = ${borrowed("keys") || prepared("key")}`,
    `The query says what this token looks for, and each key what a token offers.${then.length ? ` Both are ${then.join(" and ")}.` : ""} This is head ${head}.`);
  vector(numbers, "q", row(`${tap}.queries`, head, query));
  for (const key of tops) vector(numbers, `k of ${quoted(view.keys[key])}`, row(`${tap}.keys`, shared, key), key);
  if (shares && !own(view.sublayer)) walkScores(view, head, query);
  const values = applied(!crosses && lender === null && own("values") && "your_values", "v");
  numbers = step("Weighted values",
    `v = ${borrowed("values") || applied(normsValues && "plain_norm", projected("value"))},  head = ${own(view.sublayer) ? `your_part(q, k, ${values})` : `Σ w · ${values}`}`,
    `Each token hands over its value${normsValues ? ", brought to a steady size," : ","} and the head takes their mix.${shares && shares.length > 3 ? " These are the largest shares." : ""}`);
  for (const key of tops) vector(numbers, `${shares ? `${percent(shares[key])} × ` : ""}v of ${quoted(view.keys[key])}`, row(`${tap}.values`, shared, key), key);
  vector(numbers, "head", row(`${tap}.heads`, head, query));
  numbers = step("The heads joined", updateIs(linear(config.attention_gate ? `(${joined(config.heads)} ⊙ sigmoid(${linear(h, "gate")}))` : joined(config.heads), "output")),
    `Every head did the same with weights of its own. ${config.attention_gate ? "A gate chooses how much of each channel passes. " : ""}One matrix mixes what they found.`);
  table(numbers, ["head", ...range(config.heads)], [["length", ...range(config.heads).map(each => number(row(`${tap}.heads`, each, query)[0]))]]);
  vector(numbers, "update", row(`${tap}.output`, query));
  walkResidual(crosses ? "cross-attention" : "attention", row(`${tap}.stream`, query));
}

// A part of the user's may tap a router too, but only it knows what it does with that.
const routingOf = (layer, query) => own("feed_forward", layer) ? null : row(`${state.view.stack}.${layer}.feed_forward.router`, query);

function walkExperts(h, routing) {
  const chosen = largest(routing, config.experts_per_token), isLone = chosen.length === 1, total = chosen.reduce((sum, expert) => sum + routing[expert], 0);
  const numbers = step("Feed-forward network", `p = softmax(${h} W_router),  ${isLone ? "" : "weight = p / Σ p,  "}${updateIs(`Σ ${isLone ? "p" : "weight"} · expert(${h})`)}`,
    `A router gives each of ${config.experts} networks a probability, and the token passes through the likeliest${isLone ? "" : ` ${chosen.length}, whose weights are scaled to add up to 100%`}.`);
  const lines = table(numbers, ["expert", "p", ...isLone ? [] : ["weight"]],
    chosen.map(expert => [expert, percent(routing[expert]), ...isLone ? [] : [percent(routing[expert] / total)]]));
  lines.forEach((line, i) => shade(line.lastChild, routing[chosen[i]] / (isLone ? 1 : total)));
  if (chosen.length < config.experts) add(numbers, "p", `The other ${config.experts - chosen.length}, with ${percent(Math.max(0, 1 - total))} of p, ${config.experts - chosen.length > 1 ? "are" : "is"} not run.`, "note");
  return numbers;
}

function walkFeedForward(block, query) {
  const tap = `${block}.feed_forward`, h = inputName(tap), routing = routingOf(state.layer, query);
  const hidden = config.gated ? `${config.activation}(${linear(h, "gate")}) ⊙ (${linear(h, "up")})` : `${config.activation}(${linear(h, "up")})`;
  walkNorm(tap, query);
  const numbers = routing ? walkExperts(h, routing) : own("feed_forward") ? step("Feed-forward network", updateIs(`your_part(${h})`), "Your function stands in for the network.")
    : step("Feed-forward network", `hidden = ${hidden},  ${updateIs(linear("hidden", "down"))}`,
      `This works on the token alone, through ${thisLayer().hidden} hidden units. It moves no information between tokens.`);
  vector(numbers, "hidden", row(`${tap}.hidden`, query));
  vector(numbers, "update", row(`${tap}.output`, query));
  if (!config.layer_embedding_width) return walkResidual("the network", row(`${block}.residual`, query));
  const last = step("The layer's own embedding", `${residualIs()},  own = ${normOf(`(${config.activation}(x W_gate) ⊙ e) W_down`)},  x = (x + own) × ${rounded(thisLayer().stream_scale)}`,
    "The token gives each layer a short vector e of its own, and the stream chooses what it takes of that. The last factor is learned.");
  vector(last, "e", row(`${block}.layer_input.input`, query));
  vector(last, "own", row(`${block}.layer_input.output`, query));
  vector(last, "x", row(`${block}.residual`, query));
}

function answerIs() {
  const hidden = x => linear(x, "hidden", config.bias || config.head !== "normed"), normed = x => `layer_norm(${config.activation}(${hidden(x)}))`;
  if (config.labels.length) {
    const pooled = config.pooling !== "none" && applied(config.unit_embeddings && "unit", `${config.pooling}_token(x)`), x = pooled ? "pooled" : "x";
    const features = config.head === "linear" ? x : config.head === "normed" ? normed(x) : applied(config.head, hidden(x));
    return `${pooled ? `pooled = ${pooled},  ` : ""}chances = softmax(${linear(features, "labels", true)})`;
  }
  const x = config.scale_output ? `(x / ${rounded(Math.sqrt(config.width))})` : "x", logits = `${config.masked_head ? normed(x) : x} Uᵀ${config.output_bias ? " + b" : ""}`;
  return `chances = softmax(${config.logit_cap ? `${config.logit_cap} × tanh((${logits}) / ${config.logit_cap})` : logits})`;
}

function walkAnswer(stack, query) {
  const last = data.layers[stack].length - 1, output = row(`${stack}.output`, query);
  if (config.norm_position !== "post") {
    const numbers = step("The final norm", `x = ${spelledNorm("x", last)}`, "No layer has normed x itself, so after the last of them it is brought to a steady size once.");
    vector(numbers, "x after the last layer", row(`${stack}.${last}.residual`, query));
    vector(numbers, "x", output);
  }
  if (!data.arrays.chances || (stack === "encoder" && config.layers)) {
    const use = config.layers ? "The decoder's cross-attention reads these vectors." : config.labels.length ? "The score is made from these vectors." : "An embedding is made from these vectors.";
    return vector(step("The encoder's output", "x", use), "x after the last layer", output);
  }
  const [layers, places] = data.arrays.chances.shape, place = Math.min(query, places - 1), labelled = config.labels.length > 0, isPooled = config.pooling !== "none";
  const numbers = step(labelled ? "The labels" : config.layers ? "The next token" : "The token in this place", answerIs(),
    labelled ? (isPooled ? "After the last layer, one vector stands for the whole input." : "After the last layer, each token's vector gets a label. A word has that of its first token.") : "After the last layer, the vector is matched with every token's."
      + (layers > 1 ? " The rows above the last show what earlier layers would have said." : ""));
  if (config.norm_position === "post") vector(numbers, "x after the last layer", output);
  vector(numbers, "pooled", row("encoder.pooled.input", 0));
  const lines = table(numbers, [], range(layers).map(layer => [layers > 1 ? `layer ${layer}` : "",
    ...Array.from(row("answers", layer, place), (answer, i) => `${visible(data.answers[answer])} ${percent(row("chances", layer, place)[i])}`),
    `the rest ${percent(Math.max(0, row("chances", layer, place).reduce((rest, chance) => rest - chance, 1)))}`]));
  lines.forEach((line, layer) => row("chances", layer, place).forEach((chance, i) => shade(line.cells[i + 1], chance)));
}

function showWalk() {
  const {view, layer, head, query} = state, stack = view.stack, token = quoted(labels[stack][query]);
  $("layer").value = layer;
  if ($("head").length !== headsOf(layer)) $("head").replaceChildren(...range(headsOf(layer)).map(number => new Option(number)));
  $("head").value = head;
  $("head").parentNode.hidden = ["convolution", "own"].includes(view.mixer(layer));
  if (state.mean) $("layer").selectedIndex = $("head").selectedIndex = -1;
  defined.clear();
  $("walk-title").textContent = `Follow ${token}${state.mean ? "" : ` through layer ${layer}`}${view.writes ? `, on the way to writing ${quoted(view.queries[query])}` : ""}`;
  $("walk").replaceChildren();
  walkEmbedding(stack, query);
  if (state.mean) {
    walkMean(view, query);
    return walkAnswer(stack, query);
  }
  for (const each of views.filter(other => other.stack === stack).reverse()) (each.mixer(layer) === "attention" ? walkAttention : walkRecurrence)(each, query);
  walkFeedForward(`${stack}.${layer}`, query);
  walkAnswer(stack, query);
}

function showExperts() {
  const view = state.view, routed = range(view.layers).filter(layer => routingOf(layer, 0));
  $("experts").replaceChildren();
  if (($("routing").hidden = !routed.length)) return;
  const heading = add($("experts"), "tr");
  for (const text of ["", ...view.queries]) add(heading, "th", text && visible(text));
  for (const layer of routed) {
    const line = add($("experts"), "tr");
    add(line, "th", `layer ${layer}`);
    for (const query of range(view.queries.length)) {
      const chosen = largest(routingOf(layer, query), config.experts_per_token);
      add(line, "td", chosen.join(", ")).style.background = `hsla(${360 * chosen[0] / config.experts}, 70%, 50%, 0.3)`;
    }
  }
}
