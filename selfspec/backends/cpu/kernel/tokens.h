// The tokens of a pass: where each lies, what it sees, and where its operands are.
typedef struct {
    const Sequence *sequence;
    i64 node, slot, position, parent_slot;
    i64 prefix;            // on its way from the start of the text, a position below this is its own slot...
    const i64 *ancestors;  // ...and these are the slots of the others
} Token;

// One run of a program.
typedef struct {
    const Program *program;
    const Pass *pass;
    Token *tokens;
    i64 count;
    float *scratch;
    int precision;
    const Operation *op, *end;  // what the threads are working on
} Run;

INLINE i64 count_tokens(const Sequence *s) { return s->nodes - s->start; }

INLINE i64 stride_of(const Run *run, const Operand *x) {
    return x->space == SCRATCH ? run->program->scratch_size : x->space == OUTPUT ? run->program->output_size : 0;
}

// For token number `t` of the pass.
INLINE float *address(const Run *run, const Operand *x, i64 t) {
    if (x->space == CONSTANT) return (float *)x->address;
    if (x->space == NUMBER) return (float *)&x->number;
    return (x->space == SCRATCH ? run->scratch : run->pass->output) + t * stride_of(run, x) + x->offset;
}

INLINE float *buffer_at(const Sequence *s, i64 index, i64 head) {
    const Buffer *buffer = s->buffers + index;
    return buffer->data + s->row * buffer->row_stride + head * buffer->head_stride;
}

// `ancestors` has room for the sequence's nodes.
static Token place_token(const Sequence *s, i64 node, i64 *ancestors) {
    const i64 slot = s->length + node;
    if (!s->parents || node <= 0) return (Token){s, node, slot, slot, slot - 1, slot + 1};
    i64 depth = 0, prefix;
    for (i64 above = node; above > 0; above = s->parents[above]) depth++;
    i64 above = node;
    for (prefix = depth; above != prefix; above = s->parents[above]) ancestors[prefix--] = s->length + above;
    prefix++;
    return (Token){s, node, slot, s->length + depth, s->length + s->parents[node], s->length + prefix, ancestors + prefix};
}

static i64 open_run(Run *run) {
    const Pass *pass = run->pass;
    i64 room = 0;
    for (const Sequence *s = pass->sequences; s < pass->sequences + pass->count; s++) {
        run->count += count_tokens(s), room += s->parents ? count_tokens(s) * s->nodes : 0;
        for (i64 node = MAX(s->start, 0); node < s->nodes; node++)
            if (s->tokens[node] < 0 || s->tokens[node] >= pass->vocabulary_size) return UNKNOWN_TOKEN;
    }
    const i64 scratch_bytes = run->count * run->program->scratch_size * sizeof(float);
    if (!(run->scratch = allocate(scratch_bytes + run->count * sizeof(Token) + (room + 1) * sizeof(i64)))) return NO_MEMORY;
    Token *token = run->tokens = (Token *)((char *)run->scratch + scratch_bytes);
    i64 *ancestors = (i64 *)(run->tokens + run->count);
    float *header = run->scratch;
    for (const Sequence *s = pass->sequences; s < pass->sequences + pass->count; s++)
        for (i64 node = s->start; node < s->nodes; node++, token++, header += run->program->scratch_size) {
            *token = place_token(s, node, ancestors);
            ancestors += s->parents ? s->nodes : 0;
            header[TOKEN] = node < 0 ? 0 : s->tokens[node], header[POSITION] = token->position;
            header[LENGTH] = s->length, header[IS_TEXT] = !s->parents;
        }
    return DONE;
}
