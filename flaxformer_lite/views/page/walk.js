// The lower half of the page: one token on its way through one block, with its numbers beside each formula.
const number = value => Number.isFinite(value) ? value.toFixed(Math.abs(value) < 100 ? 2 : 0).replace("-", "−") : String(value);
const largest = (values, count) => [...values.keys()].sort((a, b) => values[b] - values[a]).slice(0, count);

function step(title, formula, why) {
  const item = add($("walk"), "li"), words = add(item, "div");
  item.dataset.step = title;
  add(words, "h3", title);
  add(words, "code", formula);
  add(words, "p", why, "note");
  define(words, formula);
  return add(item, "div", "", "scrolls");
}
// A sketch is a vector's length, followed by its first channels.
function vector(parent, name, sketch) {
  if (!sketch) return;
  const line = add(parent, "div", "", "vector"), [length, ...values] = sketch, most = Math.max(1e-9, ...values.map(Math.abs));
  line.dataset.name = name;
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

const own = name => thisLayer().parts.includes(name);
const NORM = config.norm === "rms" ? "x / √(mean(x²) + ε) ⊙ g" : `(x − mean(x)) / std(x) ⊙ g${config.bias ? " + b" : ""}`;
const linear = (input, name, hasBias = config.bias) => `${input} W_${name}${hasBias ? ` + b_${name}` : ""}`;
const updateIs = formula => `update = ${config.norm_position === "both" ? `norm(${formula})` : formula}`;
const inputName = tap => config.norm_position === "post" || !(thisLayer().has_norm || !tap.endsWith(".attention")) ? "x" : "h";
const POSITIONS = {
  learned: "A learned vector for the position is added, because attention alone does not know the order.",
  rotary: "Nothing is added for the position here. Queries and keys are rotated by it, further down.",
  relative: "Nothing is added for the position here. A learned number for each distance joins the scores, further down.",
  none: "This model is told nothing about positions.",
};

function walkEmbedding(stack, query) {
  const adds = !["rotary", "relative", "none"].includes(config.positions), first = data.picture ? "patch · W + b" : `E[token]${config.scale_embeddings ? ` × ${+Math.sqrt(config.width).toPrecision(3)}` : ""}`;
  const sum = `${first}${adds ? " + P[position]" : ""}${config.token_types ? " + T" : ""}`;
  const numbers = step("Embedding and position", `x = ${config.embedding_norm ? `norm(${sum})` : sum}`,
    (data.picture ? "A patch's pixels become a vector, and ⟨class⟩ has a learned one. " : "The token's row of a table. ") + (POSITIONS[config.positions] ?? "Fixed waves mark the position."));
  vector(numbers, first, row(`${stack}.tokens.input`, query));
  if (adds) vector(numbers, "P[position]", row(`${stack}.positions.input`, query));
  vector(numbers, "x", row(`${stack}.embeddings`, query));
  if (state.layer && !state.mean) vector(numbers, `x after layer ${state.layer - 1}`, row(`${stack}.${state.layer - 1}.residual`, query));
}

function walkNorm(tap, query) {
  if (inputName(tap) === "x") return;
  const from = config.parallel_residual && tap.endsWith("feed_forward") ? " This model takes x as it entered the block." : "";
  vector(step("Norm", `h = ${own("norm") ? "norm(x)" : NORM}`, `The vector is brought to a steady size, however much has been added to it.${from}`), "h", row(`${tap}.input`, query));
}

function walkResidual(name, sketch) {
  const sum = own("residual") ? "residual(x, update)" : "x + update";
  vector(step(`Residual after ${name}`, `x = ${config.norm_position === "post" ? `norm(${sum})` : sum}`,
    "The update is added and nothing is overwritten, so later layers still have all that came before."), "x", sketch);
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
  const numbers = step("Scores, scale, mask and softmax", `w = softmax(q · k × ${+scale.toPrecision(3)}${bias ? " + bias" : ""} + mask)`,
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
  const then = [config.qk_norm && "brought to a steady size", !crosses && rotates && "rotated by their positions"].filter(Boolean);
  walkNorm(tap, query);
  const projected = (input, name) => lender === null || name === "query" ? linear(input, name, config.bias || config.qkv_bias) : `layer ${lender}'s ${name}s`;
  let numbers = step(`Query and keys${crosses ? " of the source" : ""}`, `q = ${projected(h, "query")},  k = ${projected(crosses ? "source" : h, "key")}`,
    `The query says what this token looks for, and each key what a token offers.${then.length ? ` Both are then ${then.join(" and ")}.` : ""} This is head ${head}.`);
  vector(numbers, "q", row(`${tap}.queries`, head, query));
  for (const key of tops) vector(numbers, `k of ${quoted(view.keys[key])}`, row(`${tap}.keys`, shared, key));
  if (shares && !own(view.sublayer)) walkScores(view, head, query);
  numbers = step("Weighted values", `v = ${projected(crosses ? "source" : h, "value")},  head = ${own(view.sublayer) ? "your_part(q, k, v)" : "Σ w · v"}`,
    `Each token hands over its value${config.value_norm && !crosses ? ", brought to a steady size," : ","} and the head takes their mix.${shares && shares.length > 3 ? " These are the largest shares." : ""}`);
  for (const key of tops) vector(numbers, `${shares ? `${percent(shares[key])} × ` : ""}v of ${quoted(view.keys[key])}`, row(`${tap}.values`, shared, key));
  vector(numbers, "head", row(`${tap}.heads`, head, query));
  numbers = step("The heads joined", updateIs(linear(config.attention_gate ? `(${joined(config.heads)} ⊙ sigmoid(${linear(h, "gate")}))` : joined(config.heads), "output")),
    `Every head did the same with weights of its own. ${config.attention_gate ? "A gate chooses how much of each channel passes. " : ""}One matrix mixes what they found.`);
  table(numbers, ["head", ...range(config.heads)], [["length", ...range(config.heads).map(each => number(row(`${tap}.heads`, each, query)[0]))]]);
  vector(numbers, "update", row(`${tap}.output`, query));
  walkResidual(crosses ? "cross-attention" : "attention", row(`${tap}.stream`, query));
}

function walkFeedForward(block, query) {
  const tap = `${block}.feed_forward`, h = inputName(tap), routing = row(`${tap}.router`, query);
  const hidden = config.gated ? `${config.activation}(${linear(h, "gate")}) ⊙ (${linear(h, "up")})` : `${config.activation}(${linear(h, "up")})`;
  walkNorm(tap, query);
  const numbers = step("Feed-forward network", own("feed_forward") ? updateIs(`your_part(${h})`) : routing ? updateIs(`Σ p · expert(${h})`)
    : `hidden = ${hidden},  ${updateIs(linear("hidden", "down"))}`,
    routing ? `A router gives each of ${config.experts} networks a probability, and the token passes through the likeliest ${config.experts_per_token}.`
      : `This works on the token alone${own("feed_forward") ? "" : `, through ${thisLayer().hidden} hidden units`}. It moves no information between tokens.`);
  const chosen = routing && largest(routing, config.experts_per_token);
  if (routing) addTheRest(table(numbers, ["expert", "p"], chosen.map(expert => [expert, percent(routing[expert])])), chosen, routing);
  vector(numbers, "hidden", row(`${tap}.hidden`, query));
  vector(numbers, "update", row(`${tap}.output`, query));
  if (!config.layer_embedding_width) return walkResidual("the network", row(`${block}.residual`, query));
  const last = step("The layer's own embedding", `own = norm((${config.activation}((x + update) W_gate) ⊙ e) W_down),  x = (x + update + own) · scale`,
    "The token gives each layer a short vector e of its own, and the stream chooses what it takes of that. The scale is one learned number.");
  vector(last, "own", row(`${block}.layer_input.output`, query));
  vector(last, "x", row(`${block}.residual`, query));
}

function walkAnswer(stack, query) {
  if (config.norm_position !== "post") {
    const numbers = step("The final norm", `x = ${own("norm") ? "norm(x)" : NORM}`, "The layers only ever added to x, so after the last of them it is brought to a steady size once.");
    vector(numbers, "x after the last layer", row(`${stack}.${data.layers[stack].length - 1}.residual`, query));
    vector(numbers, "x", row(`${stack}.output`, query));
  }
  const logits = `${config.masked_head ? `norm(${config.activation}(${linear("x", "hidden")}))` : "x"} · U${config.scale_output ? ` / ${+Math.sqrt(config.width).toPrecision(3)}` : ""}${config.output_bias ? " + b" : ""}`;
  if (!data.arrays.chances || (stack === "encoder" && config.layers)) {
    const use = config.layers ? "The decoder's cross-attention reads these vectors." : config.labels.length ? "The score is made from these vectors." : "An embedding is made from these vectors.";
    return vector(step("The encoder's output", "x", use), "x", row("encoder.output", query));
  }
  const [layers, places] = data.arrays.chances.shape, place = Math.min(query, places - 1), labelled = config.labels.length > 0, isPooled = config.pooling !== "none";
  const numbers = step(labelled ? "The labels" : config.layers ? "The next token" : "The token in this place", labelled ? `softmax(classifier(${isPooled ? "pooled" : "x"}))` : `softmax(${config.logit_cap ? `${config.logit_cap} · tanh((${logits}) / ${config.logit_cap})` : logits})`,
    labelled ? (isPooled ? "After the last layer, one vector stands for the whole input." : "After the last layer, each token's vector gets a label. A word has that of its first token.") : "After the last layer, the vector is matched with every token's."
      + (layers > 1 ? " The rows above the last show what earlier layers would have said." : ""));
  const lines = table(numbers, [], range(layers).map(layer => [layers > 1 ? `layer ${layer}` : "",
    ...Array.from(row("answers", layer, place), (answer, i) => `${isolated(visible(data.answers[answer]))} ${percent(row("chances", layer, place)[i])}`),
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
  const view = state.view, routing = (layer, query) => row(`${view.stack}.${layer}.feed_forward.router`, query);
  $("experts").replaceChildren();
  if (($("routing").hidden = !routing(0, 0))) return;
  const heading = add($("experts"), "tr");
  for (const text of ["", ...view.queries]) add(heading, "th", text && visible(text));
  for (const layer of range(view.layers)) {
    const line = add($("experts"), "tr");
    add(line, "th", `layer ${layer}`);
    for (const query of range(view.queries.length)) {
      const chosen = largest(routing(layer, query), config.experts_per_token);
      add(line, "td", chosen.join(", ")).style.background = `hsla(${360 * chosen[0] / config.experts}, 70%, 50%, 0.3)`;
    }
  }
}
