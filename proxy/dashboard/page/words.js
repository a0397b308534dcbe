// What the legends' words mean, for whoever points at one.

export const MEANINGS = {
  local: "Already in the decode node's paged cache",
  pushed: "Written to the decode node by the prefill node, which computed it or had it cached",
  pulled: "Read by the decode node from the prefill node, which computed it or had it cached",
  offloaded: "Loaded by the decode node from a tier: host memory, disk or the remote store",
  computed: "Computed by the decode node: at least the last token of each prompt",
  queue: "Waiting in the proxy and on the nodes",
  prefill: "Computing the prompt",
  transfer: "Waiting for KV from the prefill node or a tier, apart from its computation",
  decode: "From the first token to the last",
  other: "The rest, such as the messages between the proxy and the nodes",
  "any cache": "Prompt tokens that no node had to compute",
  "decode node": "Hits in the decode node's paged cache",
  elsewhere: "Hits in the prefill node's paged cache, or in a tier",
};
