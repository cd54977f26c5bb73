// Short convolutions and scans. Plain text goes straight into a layer's state. A tree leaves the state alone: each node
// continues from its parent, by the very steps that plain decoding would take, and `commit` repeats the accepted ones.

// A chain of records, and for a tree each one's parent.
typedef struct {
    const Sequence *sequence;
    const float *records;
    i64 stride, count;
    const i64 *order;  // which records, or null for all in turn
    const i64 *parents;
    float *out;  // of record `start`, or null
    i64 start, out_stride;
} Chain;

typedef struct {
    const Recurrence *shape;
    const Run *run;
    Chain *chains;
    float *scratch;
    i64 scratch_size, width;  // the second counts the columns of a state that a piece takes
} Recurring;

INLINE const float *record_at(const Chain *chain, i64 n) { return chain->records + (chain->order ? chain->order[n] : n) * chain->stride; }

static void log_record(const void *shared, i64 t, int thread) {
    const Recurring *job = shared;
    const Token *token = job->run->tokens + t;
    const i64 size = job->shape->record_size;
    if (token->sequence->parents)
        memcpy(buffer_at(token->sequence, job->shape->log, 0) + token->node * size, address(job->run, &job->run->op->a, t), size * sizeof(float));
}

INLINE void convolve_taps(float *restrict y, const Recurrence *shape, const float *const *inputs, int taps) {
    const float *restrict weights = shape->weights;
    for (i64 c = 0; c < shape->record_size; c++) {
        float total = 0;
        for (int j = 0; j < taps; j++) total += weights[c * taps + j] * inputs[j][c];
        y[c] = total;
    }
}

static void convolve_token(const void *shared, i64 t, int thread) {
    const Recurring *job = shared;
    const Recurrence *shape = job->shape;
    const Token *token = job->run->tokens + t;
    const Chain *chain = job->chains + (token->sequence - job->run->pass->sequences);
    const float *state = buffer_at(token->sequence, shape->state, 0), *inputs[shape->taps];
    for (i64 j = shape->taps, n = token->node; j--; n = chain->parents && n > 0 ? chain->parents[n] : n - 1)
        inputs[j] = n < 0 ? state + (shape->taps + n) * shape->record_size : record_at(chain, n);
    float *y = address(job->run, &job->run->op->y, t);
    if (shape->taps == 4) convolve_taps(y, shape, inputs, 4);  // a constant lets the compiler use vectors
    else if (shape->taps == 3) convolve_taps(y, shape, inputs, 3);
    else convolve_taps(y, shape, inputs, shape->taps);
    for (i64 c = 0; shape->bias && c < shape->record_size; c++) y[c] += shape->bias[c];
}

static void shift_window(const Recurrence *shape, const Chain *chain) {
    float *state = buffer_at(chain->sequence, shape->state, 0);
    const i64 size = shape->record_size;
    for (i64 j = 0, n = chain->count - shape->taps; chain->count && j < shape->taps; j++, n++)
        memcpy(state + j * size, n < 0 ? state + (shape->taps + n) * size : record_at(chain, n), size * sizeof(float));
}

// One token's step, on some columns of a head's state S, [key_size][stride]:
//
//     S = decay S + key x update,  out = query S
//
// The update is the value, or by the delta rule  beta (value - key (decay S)).
// A record is [queries][keys][values][decays][betas]; neighbouring heads share a query and a key.
INLINE void scan_step_as(const Recurrence *shape, const float *record, i64 head, i64 column, float *to, i64 to_stride,
                         const float *from, i64 from_stride, float *out, int vectors) {
    const i64 size = shape->key_size, heads = shape->heads, keys = shape->groups * size;
    const float *query = record + head / (heads / shape->groups) * size, *key = query + keys;
    const float *value = record + 2 * keys + head * shape->value_size + column, *gates = record + 2 * keys + heads * shape->value_size;
    const floats decay = splat(gates[head]);
    floats updates[WIDE], sums[WIDE] = {0};
    for (i64 k = 0; shape->is_delta_rule && k < size; k++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[v] += AT(from + k * from_stride + v * LANES) * key[k];
    UNROLLED for (int v = 0; v < vectors; v++) {
        updates[v] = AT(value + v * LANES);
        if (shape->is_delta_rule) updates[v] = (updates[v] - sums[v] * decay) * gates[heads + head];
        sums[v] = (floats){0};
    }
    for (i64 k = 0; k < size; k++) {
        const floats writes = splat(key[k]), reads = splat(query[k]);
        UNROLLED for (int v = 0; v < vectors; v++) {
            const floats state = AT(from + k * from_stride + v * LANES) * decay + updates[v] * writes;
            AT(to + k * to_stride + v * LANES) = state, sums[v] += state * reads;
        }
    }
    UNROLLED for (int v = 0; v < vectors; v++)
        if (out) AT(out + v * LANES) = sums[v];
}

static void scan_piece(const void *shared, i64 piece, int thread) {
    const Recurring *job = shared;
    const Recurrence *shape = job->shape;
    const i64 size = shape->value_size, width = job->width, blocks = size / width, area = shape->key_size * width;
    const i64 head = piece / blocks % shape->heads, column = piece % blocks * width;
    const Chain *chain = job->chains + piece / blocks / shape->heads;
    float *state = buffer_at(chain->sequence, shape->state, head) + column, *copies = job->scratch + thread * job->scratch_size;
    for (i64 n = 0; n < chain->count; n++) {
        const int has_parent = chain->parents && n;
        const float *from = has_parent ? copies + chain->parents[n] * area : state;
        float *to = chain->parents ? copies + n * area : state;
        float *out = chain->out && n >= chain->start ? chain->out + (n - chain->start) * chain->out_stride + head * size + column : NULL;
#define STEP(vectors) scan_step_as(shape, record_at(chain, n), head, column, to, chain->parents ? width : size, from, has_parent ? width : size, out, vectors)
        if (width == WIDE * LANES) STEP(WIDE);
        else STEP(1);
    }
}

static i64 scan(Team *team, Recurring job, i64 chains) {
    const Recurrence *shape = job.shape;
    job.width = shape->value_size % (WIDE * LANES) ? LANES : WIDE * LANES;
    for (i64 n = 0; n < chains; n++)
        if (job.chains[n].parents) job.scratch_size = MAX(job.scratch_size, job.chains[n].count * shape->key_size * job.width);
    if (!(job.scratch = allocate((team->seats * job.scratch_size + 1) * sizeof(float)))) return NO_MEMORY;
    share(team, scan_piece, &job, chains * shape->heads * (shape->value_size / job.width));
    return free(job.scratch), DONE;
}

static i64 recur(Team *team, const Run *run) {
    const Operation *op = run->op;
    const Recurrence *shape = op->details;
    const i64 count = run->pass->count;
    Recurring job = {shape, run, malloc(count * sizeof(Chain))};
    if (!job.chains) return NO_MEMORY;
    for (i64 n = 0, t = 0; n < count; t += count_tokens(run->pass->sequences + n++)) {
        const Sequence *s = run->pass->sequences + n;
        const float *records = s->parents ? buffer_at(s, shape->log, 0) : address(run, &op->a, t);
        const i64 stride = s->parents ? shape->record_size : stride_of(run, &op->a);
        job.chains[n] = (Chain){s, records, stride, s->nodes, NULL, s->parents, address(run, &op->y, t), s->start, stride_of(run, &op->y)};
    }
    share_rows(team, log_record, &job, run->count);
    i64 outcome = DONE;
    if (op->kind == SCAN) outcome = scan(team, job, count);
    else share_rows(team, convolve_token, &job, run->count);
    for (i64 n = 0; op->kind == CONVOLVE && n < count; n++)
        if (!job.chains[n].parents) shift_window(shape, job.chains + n);
    return free(job.chains), outcome;
}

static i64 commit_paths(Team *team, const Program *program, const Sequence *paths, i64 count) {
    Chain *chains = malloc(count * sizeof(Chain));
    i64 outcome = chains ? DONE : NO_MEMORY;
    for (const Operation *op = program->operations; outcome == DONE && op < program->operations + program->count; op++) {
        if (op->kind != CONVOLVE && op->kind != SCAN) continue;
        const Recurrence *shape = op->details;
        for (i64 n = 0; n < count; n++) {
            chains[n] = (Chain){paths + n, buffer_at(paths + n, shape->log, 0), shape->record_size, paths[n].nodes, paths[n].tokens};
            if (op->kind == CONVOLVE) shift_window(shape, chains + n);
        }
        if (op->kind == SCAN) outcome = scan(team, (Recurring){shape, NULL, chains}, count);
    }
    return free(chains), outcome;
}

// Adds logged nodes to the states of the program's layers. A path's `tokens` are its nodes, the root first.
i64 commit(const Program *program, const Sequence *paths, i64 count, i64 threads) {
    return WITH_TEAM(threads, commit_paths(team, program, paths, count));
}
