// A mixture's matmuls: the router's, whose weights are read where PyTorch keeps them, and those of the chosen experts.

// Eight outputs for every token. `b` holds the weights, [outputs][inputs].
static void multiply_dense_piece(const void *job, i64 piece, int thread) {
    const Run *run = job;
    const Operation *op = run->op;
    const i64 inputs = op->sizes[2], count = MIN(8, op->sizes[1] - 8 * piece);
    for (i64 t = 0; t < run->count; t++) {
        const float8 sums = dot_eight(op->b.address + 8 * piece * inputs, count, address(run, &op->a, t), inputs);
        memcpy(address(run, &op->y, t) + 8 * piece, &sums, count * sizeof(float));
    }
}

// The choices of all tokens, sorted by expert. Choice c is number c % choices of token c / choices.
typedef struct {
    const Run *run;
    i64 *sorted, *starts, *experts;  // the last two for each expert in use
    float *inputs, *outputs;         // in the order of `sorted`
    _Atomic i64 outcome;
} Routing;

static void multiply_expert(Team *team, Routing *job, i64 n) {
    const Operation *op = job->run->op;
    const Matrix *m = (const Matrix *)op->details + job->experts[n];
    const i64 choices = op->sizes[1], first = job->starts[n], rows = job->starts[n + 1] - first;
    float *x = job->inputs + first * m->inputs, *y = job->outputs + first * m->outputs;
    const i64 *own = job->sorted + first;
    for (i64 r = 0; r < rows; r++)
        memcpy(x + r * m->inputs, address(job->run, &op->a, own[r] / choices) + own[r] % choices * op->a.strides[1], m->inputs * sizeof(float));
    if (multiply(team, x, m->inputs, rows, job->run->precision, &(Matmul){y, m->outputs, m}, 1)) job->outcome = NO_MEMORY;
    for (i64 r = 0; r < rows; r++)
        memcpy(address(job->run, &op->y, own[r] / choices) + own[r] % choices * m->outputs, y + r * m->outputs, m->outputs * sizeof(float));
}

static void multiply_expert_alone(const void *job, i64 n, int thread) {
    Team alone;
    multiply_expert(open_team(&alone, 1), (Routing *)job, n);
}

// `b` holds each token's sizes[1] choices among sizes[0] experts, and `a` an input for each choice.
static i64 multiply_routed(Team *team, const Run *run) {
    const Operation *op = run->op;
    const Matrix *m = op->details;
    const i64 experts = op->sizes[0], choices = op->sizes[1], count = run->count * choices;
    Routing job = {run, calloc(count + 3 * (experts + 1), sizeof(i64))};
    job.inputs = allocate(count * (m->inputs + m->outputs) * sizeof(float));
    if (!job.sorted || !job.inputs) return free(job.sorted), free(job.inputs), NO_MEMORY;
    job.outputs = job.inputs + count * m->inputs, job.starts = job.sorted + count, job.experts = job.starts + experts + 1;
    i64 *next = job.experts + experts + 1, used = 0;
#define EXPERT_OF(c) to_place(address(run, &op->b, c / choices)[c % choices], experts)
    for (i64 c = 0; c < count; c++) next[EXPERT_OF(c)]++;
    for (i64 expert = 0; expert < experts; expert++) {
        if (!next[expert]) continue;
        job.experts[used] = expert, job.starts[used + 1] = job.starts[used] + next[expert];
        next[expert] = job.starts[used++];
    }
    for (i64 c = 0; c < count; c++) job.sorted[next[EXPERT_OF(c)]++] = c;
    // Threads that take whole experts need not meet after each, but must have enough of them to end together.
    if (used >= 4 * team->threads) share(team, multiply_expert_alone, &job, used);
    else
        for (i64 n = 0; n < used; n++) multiply_expert(team, &job, n);
    return free(job.sorted), free(job.inputs), job.outcome;
}
