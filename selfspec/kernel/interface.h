// What Python sees of the kernel. cffi reads this same file, so it holds no preprocessor lines.
typedef int64_t i64;

// PAIRED is bfloat16 for AMX: [input / 2][PANEL][2]. TWELVE is described in twelve.h, and the last two in groups.h.
enum { BFLOAT16, FLOAT16, FLOAT32, PAIRED, TWELVE, INT8, INT4 };
enum { GROUP = 32 };

// What a product of many rows may do for speed. Only IN_ORDER gives a row the same bits as it would have alone.
// UNROUNDED is for quantised weights alone: it is in order, and leaves their inputs in float32.
typedef enum { IN_ORDER, ANY_ORDER, ROUNDED, UNROUNDED } Precision;

typedef struct {
    uint32_t input;
    uint16_t lane, weight;  // a bfloat16
} Correction;

typedef struct {
    const float *down, *up;  // [rank][input] and [output][rank]
    i64 rank;
    float scaling;
} Lora;

typedef struct {
    const char *panels;  // [panel][input][PANEL], in the plain formats
    i64 outputs, inputs, format;
    const float *bias;              // may be null
    const float *scales;            // [panel][PANEL], from TWELVE on
    const Correction *corrections;  // for TWELVE
    const i64 *starts;              // [panel + 1]: of each panel's corrections
    const Lora *loras;
    i64 lora_count;
} Matrix;

typedef struct {
    Matrix query, key, value, output, gate, up, down;  // if `key` or `up` is empty, `query` or `gate` gives it too
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm, *attention_output_norm, *mlp_output_norm;  // may be null
    i64 head_size, key_heads, window;              // a window of 0 sees everything
    i64 rotated, rotation_start, rotation_stride;  // how much of a head turns, and where its rotations lie
    i64 has_gelu;                                  // in place of SiLU
    float epsilon, norm_offset;                    // a norm scales by its weight plus the offset
    float scaling, branch_scale;                   // of attention's scores, and of what joins the residual stream
} Layer;

typedef struct {
    i64 batch, tokens, nodes, extent;
    const i64 *positions, *slots, *prefix;  // [batch][tokens]
    const uint8_t *branch;                  // [batch][tokens][nodes], or null
    const i64 *first;                       // [batch], or null
    const float *rotations;                 // [position][kind of layer][cos, sin][rotated / 2]
    float *keys, *values;                   // the first layer's: [batch][head][slot][head_size]
    i64 layer_stride, row_stride, head_stride;
} PassLayout;

typedef struct {
    Matrix embedding, lm_head;
    const Layer *layers;
    const float *norm;
    i64 depth;
    float embedding_scale;
} Model;

typedef struct {
    Matrix fuse, vocabulary;
    const Layer *twin;
    const float *bias;  // of each slot of the vocabulary
    i64 prefix_only;
} Head;

typedef struct {
    PassLayout cache;       // without the arrays that describe a pass; `nodes` is the tree's size
    float *exits, *finals;  // [batch][slot][width]: the states after the trunk, and after the last layer
    i64 slots, exit;        // the trunk is the first `exit` layers
    const i64 *lengths;           // [batch]
    const i64 *tokens, *parents;  // [batch][nodes]
} Tree;

typedef enum { DONE, NO_MEMORY, UNKNOWN_TOKEN } Outcome;

i64 panel_width(void);
i64 request_amx(void);
int can_round(void);
i64 pack_twelve(const Matrix *m, i64 *counts, i64 room, const uint16_t *plain, i64 threads);
i64 quantize(const Matrix *to, const Matrix *from, i64 threads);
i64 read_outputs(float *out, const Matrix *m, const i64 *ids, i64 count, i64 threads);
i64 linear(float *y, const float *x, i64 rows, const Matrix *m, i64 threads, i64 precision);
void normalize(float *y, const float *x, const float *weight, i64 rows, i64 size, float epsilon, float offset);
i64 run_layers(const Layer *layers, i64 count, float *hidden, const PassLayout *layout, i64 keys_only, i64 threads,
               i64 precision);
i64 run_head(const Model *model, const Tree *tree, i64 start, i64 threads, float *logits, const Head *head);
i64 run_rest(const Model *model, const Tree *tree, i64 start, i64 threads, float *logits);
void keep(float *cache, i64 layers, i64 batch, i64 heads, i64 slots, i64 size, const i64 *lengths, const i64 *path,
          i64 count);
void likeliest(float *probs, i64 *picked, const float *logits, const i64 *tokens, i64 rows, i64 size, i64 count,
               float sharpness);
