// What each symbol in the walk's formulas stands for. A step lists those that no earlier step has used.
const ACTIVATIONS = {
  relu: "max(0, z) for each channel z", squared_relu: "max(0, z)² for each channel z", silu: "z · sigmoid(z) for each channel z",
  gelu: "a smooth max(0, z) for each channel z", gelu_tanh: "a smooth max(0, z) for each channel z",
};
const SYMBOLS = {
  ...ACTIVATIONS,
  x: "this token's vector, which each layer adds to", x_in: "x as it entered this block", h: "x after the norm", update: "what this sublayer adds to x",
  E: "a learned table with a row for each token", P: "the vector that marks a position", T: "a learned vector that says which text of a pair this is",
  patch: "the pixels of one square of the picture", C: "a learned vector", g: "a learned gain for each channel", b: "a learned vector that is added, called a bias",
  W: "a learned matrix; each name after it is another", "⊙": "the product, channel by channel",
  mean: "the mean over the channels", var: "the variance over the channels", "ε": `${config.norm_epsilon}, which keeps the divisor from 0`,
  rms_norm: "z / √(mean(z²) + ε), times a learned gain", plain_norm: "z / √(mean(z²) + ε)", layer_norm: "(z − mean(z)) / √(var(z) + ε), times a learned gain, plus any bias",
  unit: "z divided by its length", rotate: "turns pairs of channels by angles that grow with the token's position (RoPE)",
  q: "the query", k: "a key", v: "a value", w: "the attention weights", source: "the encoder's output for a token of the source",
  softmax: "exp of each number, divided by the sum of them all", sigmoid: "1 / (1 + exp(−z)) for each channel z", softplus: "log(1 + exp(z))",
  mask: "0 for a token that may be seen, and −∞ for one that may not", bias: "a learned number for the distance between the two tokens",
  head: "what one head found", hidden: "the vector inside this sublayer", "Σ": "the sum over the tokens, the heads or the chosen experts",
  p: "the router's probability for an expert", weight: "how much an expert counts", expert: "one of this layer's networks",
  U: "a learned table with a row for each token, which may be E itself", chances: "the probability of each answer",
  tanh: "a curve that is z near 0, and never passes ±1", pooled: "one vector for the whole input",
  first_token: "that of the first token", mean_token: "the mean over the tokens", max_token: "each channel's largest value over the tokens",
  S: "this head's memory, which is 0 before the first token", "α": "the share of the memory that is kept", "β": "how strongly this token writes",
  rate: "a learned number for this head, above 0", offset: "a learned number for this head",
  convolution: "a weighted sum of each channel over the last few tokens", e: "this token's own vector for this layer", own: "what this layer takes of e",
  state: "what your mixer carries from token to token", your_part: "your own function", your_mixer: "your own mixer", your_norm: "your own norm",
  your_values: "your own function of the values", your_residual: "your own function in place of +",
};
const defined = new Set();

function define(parent, formula) {
  const words = formula.match(/[A-Za-z_]+|[⊙Σαβε]/g).map(word => word.replace(/^([Wb])_.*/, "$1"));
  const fresh = [...new Set(words)].filter(word => Object.hasOwn(SYMBOLS, word) && !defined.has(word)), list = add(parent, "dl", "", "note");
  for (const word of fresh) {
    defined.add(word);
    add(list, "dt", word);
    add(list, "dd", SYMBOLS[word]);
  }
}
