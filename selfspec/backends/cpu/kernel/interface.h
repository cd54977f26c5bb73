// What Python sees of the kernel. cffi reads this same file, so it holds no preprocessor lines.
typedef int64_t i64;

// PAIRED is bfloat16 for AMX: [input / 2][PANEL][2]. TWELVE is described in twelve.h, and the last two in groups.h.
enum { BFLOAT16, FLOAT16, FLOAT32, PAIRED, TWELVE, INT8, INT4 };
enum { GROUP = 32, SUPERGROUP = 128 };
typedef enum {
    SCAN_COLUMNS = 16,     // a scan's value size is a multiple of this
    BLOCK = 16, SPAN = 256  // slots that attention takes together
} Size;

// IN_ORDER gives a row the same bits as it would have alone. ROUNDED lets many rows trade their last digits for speed.
// UNROUNDED is in order too, and leaves the inputs of quantised weights in float32.
typedef enum { IN_ORDER, ROUNDED, UNROUNDED } Precision;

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
    const float *scales;            // [panel][PANEL], for TWELVE
    const Correction *corrections;  // for TWELVE
    const i64 *starts;              // [panel + 1]: of each panel's corrections
    const Lora *loras;
    i64 lora_count;
    const i64 *chosen;  // if not null, a matmul computes only these panels, and gives -inf elsewhere
    i64 chosen_count;
} Matrix;

// A program takes each token through a list of operations, over a row of scratch memory that is the token's own.
typedef enum {
    // Element by element, over up to three axes: y = f(a), y = f(a, b), and y = a ? b : c.
    COPY, EXP, LOG, SQRT, RSQRT, SIGMOID, SILU, TANH, GELU, GELU_TANH, SOFTPLUS, FLOOR, COS, SIN,
    ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, POWER, LESS, EQUAL, WHERE,
    GATHER, SCATTER,             // y = a[b] and y[b] = a, among c places that lie `index` apart
    SUM, SUM_OF_SQUARES, TOP_K,  // along the last axis. TOP_K writes the `index` largest to y, and their places to b
    STORE, LOAD, LOAD_PARENT,    // between a or y, [heads][size], and the token's or its parent's slot in buffer `index`
    STORE_NEW,                   // as STORE, but not for a token that was committed before the pass
    LOAD_POSITION,               // the position's row of `Pass.by_position`
    // Those above need one token at a time, and those below all of a pass.
    EMBED, MATMUL, DENSE_MATMUL, ROUTED_MATMUL, ATTEND, CONVOLVE, SCAN
} Kind;

typedef enum { TOKEN, POSITION, LENGTH, IS_TEXT, HEADER_SIZE } Header;  // how a token's scratch memory starts

typedef enum { NUMBER, CONSTANT, SCRATCH, OUTPUT } Space;

typedef struct {
    Space space;
    int32_t strides[3];
    union {
        i64 offset;  // in the token's row of scratch memory, or of the output
        const float *address;
        float number;
    };
} Operand;

typedef struct {
    Kind kind;
    int32_t sizes[3];
    Operand y, a, b, c;
    i64 index;
    const void *details;  // a Matrix, one for each expert, or one of the three below
} Operation;

// What a token sees: the way to itself, only committed text, or a block of drafts, whose window ends where it starts.
typedef enum { ANCESTORS, TEXT, BLOCK_SO_FAR, WHOLE_BLOCK } Sight;

typedef struct {
    i64 keys, values;  // the buffers
    i64 heads, key_heads, key_size, value_size;
    i64 window;          // 0 sees everything
    float scaling, cap;  // of the scores; 0 is no cap
    const float *sinks;  // [heads], or null
    i64 masses, view;    // buffers of [head][block], or -1: see `Sequence`
    const i64 *borrowed;  // if not null, these are the `key_heads` of a model's layer that a head reads
    i64 sight;
} Attention;

// A layer that carries a state from token to token. `a` is the token's record: all that it gives the state.
typedef struct {
    i64 state, log;  // the buffers. A tree leaves the state alone, and logs each node's record for `commit`
    i64 record_size;
    i64 taps;                                // CONVOLVE: the state is [taps][channels], the last inputs
    const float *weights, *bias;             // [channels][taps], and [channels] or null
    i64 heads, groups, key_size, value_size; // SCAN: the state is [heads][key_size][value_size]
    i64 is_delta_rule;
} Recurrence;

typedef struct {
    const Operation *operations;
    i64 count, scratch_size, output_size;  // the sizes are in floats for each token
} Program;

typedef struct {
    float *data;  // [row][head][slot][size]
    i64 row_stride, head_stride;
} Buffer;

// One row's part of a pass. Node n lies in slot length + n, and nodes below zero are the last committed tokens.
typedef struct {
    const Buffer *buffers;
    i64 row, length, start, nodes;  // the pass takes the nodes from `start` on
    i64 first;                      // slots below this are empty
    const i64 *tokens, *parents;    // [nodes]. Without parents it is plain text, which is committed as it is read
    i64 notes_masses;               // whether attention writes how much its last queries gave to each BLOCK of slots
    // A draft may attend to the slots from `recent` on, and to `view_spans` SPANs' worth of the blocks in `view`.
    i64 recent, view_spans;
} Sequence;

typedef struct {
    const Sequence *sequences;
    i64 count, vocabulary_size;
    const float *by_position;  // [position][size of LOAD_POSITION]
    float *output;             // [token][output_size]
} Pass;

typedef enum { DONE, NO_MEMORY, UNKNOWN_TOKEN } Outcome;

i64 panel_width(void);
i64 request_amx(void);
int can_round(void);
i64 pack_twelve(const Matrix *m, i64 *counts, i64 room, const uint16_t *plain, i64 threads);
void mix_rows(float *out, const float *x, i64 rows, i64 inputs);
i64 quantize(const Matrix *to, const Matrix *from, const float *feedback, i64 threads);
i64 read_outputs(float *out, const Matrix *m, const i64 *ids, i64 count, i64 threads);
i64 linear(float *y, const float *x, i64 rows, const Matrix *m, i64 threads, i64 precision);
i64 run_program(const Program *program, const Pass *pass, i64 threads, i64 precision);
i64 commit(const Program *program, const Sequence *paths, i64 count, i64 threads);
void keep(float *cache, i64 layers, i64 batch, i64 heads, i64 slots, i64 size, const i64 *lengths, const i64 *path,
          i64 count);
void likeliest(float *probs, i64 *picked, const float *logits, const i64 *tokens, i64 rows, i64 size, i64 count,
               float sharpness);
