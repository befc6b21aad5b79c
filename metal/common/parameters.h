// Constants and kernel parameters. The host and the shaders both compile this file, so it holds
// only plain structs.

enum : int {
  kSimdWidth = 32,
  kRowsPerSimdgroup = 4,
  kTokensPerSimdgroup = kSimdWidth / kRowsPerSimdgroup,  // The grouped GEMV's M tile.
  kMaxSimdgroups = 8,
  kMaxGemvPairs = 32,      // The largest top_k of the one-token kernels,
  kMaxGemvExperts = 1024,  // and the largest expert count that they route.
  kMaxExperts = 4096,
  kMaxGroups = 256,
  kMaxStreams = 8,
  kHeadElementsPerLane = 8,
  kCopyBlockSize = 1024,  // Elements.
  kMixSliceSize = 1024,   // Columns: a multiple of every format's chunk size and group size.
};

// The run-time part of a projection's layout. Its column count and row strides are constants.
struct MatrixShape {
  int64_t weight, scales, offsets, global_scale, bias;  // Expert strides, in bytes.
  int32_t row_count;
};

struct RoutingShape {
  int64_t id_count, slot_count;
  int32_t pair_count, top_k;
};

struct ActivationParameters {
  float limit;  // Infinity disables clamping.
  float alpha, up_offset;
};

struct MlpShape {
  MatrixShape gate, up;
  ActivationParameters activation;
};

struct RouteParameters {
  int64_t token_count;
  int32_t expert_count, top_k, scoring;
  int32_t groups, top_groups, sums_top_two;
  int32_t ranks_logits, normalizes;
  float sum_epsilon, scale;
};

struct GateUpParameters {
  RoutingShape routing;
  MlpShape routed, shared;
  RouteParameters route;
};

struct DownParameters {
  RoutingShape routing;
  MatrixShape routed, shared;
};

struct GroupedParameters {
  MlpShape mlp;
  int32_t input_count;
  float scale;
};

struct RouterParameters {
  MatrixShape router;
  float eps;
};

struct ActivateParameters {
  ActivationParameters activation;
  int32_t width;
};

struct CombineParameters {
  int64_t id_count, token_count;
  int32_t top_k, width;
  float scale;
};

struct ConvParameters {
  int64_t work_item_count;
  int32_t token_count, channel_count, tap_count;
  int32_t block_size, block_count, normed_block_count;
  float eps;
};

struct RecurrenceParameters {
  int64_t work_item_count;
  int32_t token_count, head_count;
  int32_t heads_per_key_head;
  int32_t value_dim;
  float scale;
};

struct NormParameters {
  int64_t row_count;
  int32_t width;
  float eps;
};

struct RollbackParameters {
  int64_t work_item_count, block_count, state_size, token_count;
};

struct StreamsShape {
  int64_t token_count;
  int32_t stream_count, width;
};

struct ExpandParameters {
  StreamsShape streams;
  MatrixShape matrix;
};

struct EnterParameters {
  StreamsShape streams;
  int32_t mix_size, slice_count, iterations;
  float eps, norm_eps;
};
