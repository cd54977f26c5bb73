// The operations that need one token alone. A token's bits cannot depend on the others, since it never meets them.

// The normal distribution's CDF, by formula 7.1.26 of Abramowitz and Stegun, which is good to float32's precision.
INLINE floats normal_cdf(floats x) {
    const floats t = 1 / (1 + 0.231641888f * max_each(x, -x));
    const floats series = (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
    const floats tail = 0.5f * series * t * exp_each(-0.5f * x * x);
    return choose(x < 0, tail, 1 - tail);
}

// Layers apply these to a few numbers only, so the C library is fast enough.
static float compute_one(int kind, float a, float b) {
    switch (kind) {
    case LOG: return logf(a);
    case SQRT: return sqrtf(a);
    case RSQRT: return 1 / sqrtf(a);
    case SOFTPLUS: return a > 20 ? a : log1pf(expf(a));
    case FLOOR: return floorf(a);
    case COS: return cosf(a);
    case SIN: return sinf(a);
    case POWER: return powf(a, b);
    case LESS: return a < b;
    default: return a == b;
    }
}

INLINE floats compute(int kind, floats a, floats b, floats c, int lanes) {
    switch (kind) {
    case COPY: return a;
    case EXP: return exp_each(a);
    case SIGMOID: return 1 / (1 + exp_each(-a));
    case SILU: return a / (1 + exp_each(-a));
    case TANH: return tanh_each(a);
    case GELU: return a * normal_cdf(a);
    case GELU_TANH: return a / (1 + exp_each(a * (-1.59576912f - 0.0713548163f * a * a)));
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    case MAXIMUM: return max_each(b, a);
    case MINIMUM: return min_each(b, a);
    case WHERE: return choose(a != 0, b, c);
    }
    for (int i = 0; i < lanes; i++) a[i] = compute_one(kind, a[i], b[i]);
    return a;
}

// Along the last axis, from place `first` on, with any strides.
static void map_lanes(const Operation *op, float *y, const float *a, const float *b, const float *c, i64 first) {
    for (; first < op->sizes[2]; first += LANES) {
        const int lanes = MIN(LANES, op->sizes[2] - first);
        floats x = splat(1), u = x, v = x;
        for (i64 i = 0, at = first; i < lanes; i++, at++)
            x[i] = a[at * op->a.strides[2]], u[i] = b[at * op->b.strides[2]], v[i] = c[at * op->c.strides[2]];
        x = compute(op->kind, x, u, v, lanes);
        for (int i = 0; i < lanes; i++) y[(first + i) * op->y.strides[2]] = x[i];
    }
}

INLINE floats vector_at(const float *x, i64 is_there, floats otherwise) {
    if (is_there) return AT(x);
    return otherwise;
}

// Returns how far it got in whole vectors. Each input lies side by side, or is one number.
INLINE i64 map_vectors(const Operation *op, float *y, const float *a, const float *b, int kind) {
    const floats one_a = splat(*a), one_b = splat(*b);
    const i64 size = op->sizes[2], has_a = op->a.strides[2], has_b = op->b.strides[2];
    i64 i = 0;
    for (; i + LANES <= size; i += LANES) AT(y + i) = compute(kind, vector_at(a + i, has_a, one_a), vector_at(b + i, has_b, one_b), one_b, LANES);
    return i;
}

INLINE float add_up(const float *a, i64 size, int of_squares) {
    floats sums[2] = {0};
    i64 i = 0;
    for (; i + 2 * LANES <= size; i += 2 * LANES)
        UNROLLED for (int h = 0; h < 2; h++) sums[h] += AT(a + i + h * LANES) * vector_at(a + i + h * LANES, of_squares, splat(1));
    float total = sum(sums[0] + sums[1]);
    for (; i < size; i++) total += a[i] * (of_squares ? a[i] : 1);
    return total;
}

// Largest first.
static void top_k(float *values, float *places, const float *a, i64 size, i64 count) {
    for (i64 i = 0; i < size; i++) {
        if (i >= count && !(a[i] > values[count - 1])) continue;
        i64 rank = MIN(i, count - 1);
        for (; rank && a[i] > values[rank - 1]; rank--) values[rank] = values[rank - 1], places[rank] = places[rank - 1];
        values[rank] = a[i], places[rank] = i;
    }
}

// A place that is no number, or out of range, must not reach other memory.
INLINE i64 to_place(float place, i64 count) { return place >= 0 ? (place < count ? place : count - 1) : 0; }

static void gather_or_scatter(const Operation *op, float *y, const float *a, const float *b) {
    for (i64 i = 0; i < op->sizes[2]; i++) {
        const i64 shift = to_place(b[i * op->b.strides[2]], op->c.number) * op->index, gathers = op->kind == GATHER;
        y[i * op->y.strides[2] + (gathers ? 0 : shift)] = a[i * op->a.strides[2] + (gathers ? shift : 0)];
    }
}

INLINE void run_axes(const Operation *op, float *const at[4], int kind) {
    const Operand *operands[] = {&op->y, &op->a, &op->b, &op->c};
    const int is_dense = op->y.strides[2] == 1 && op->a.strides[2] <= 1 && op->b.strides[2] <= 1;
    for (i64 i = 0; i < op->sizes[0]; i++)
        for (i64 j = 0; j < op->sizes[1]; j++) {
            float *p[4];
            UNROLLED for (int n = 0; n < 4; n++) p[n] = at[n] + i * operands[n]->strides[0] + j * operands[n]->strides[1];
            if (kind == SUM || kind == SUM_OF_SQUARES) *p[0] = add_up(p[1], op->sizes[2], kind == SUM_OF_SQUARES);
            else if (kind == TOP_K) top_k(p[0], p[2], p[1], op->sizes[2], op->index);
            else if (kind == GATHER) gather_or_scatter(op, p[0], p[1], p[2]);
            else {
                const i64 done = is_dense && kind != WHERE ? map_vectors(op, p[0], p[1], p[2], kind) : 0;
                if (done < op->sizes[2]) map_lanes(op, p[0], p[1], p[2], p[3], done);
            }
        }
}

static void store(const Operation *op, const Token *token, const float *a) {
    const i64 size = op->sizes[2];
    for (i64 head = 0; head < op->sizes[1]; head++)
        memcpy(buffer_at(token->sequence, op->index, head) + token->slot * size, a + head * op->a.strides[1], size * sizeof(float));
}

static void load(const Operation *op, const Token *token, float *y) {
    const i64 size = op->sizes[2], slot = op->kind == LOAD ? token->slot : token->parent_slot;
    if (slot < 0) memset(y, 0, size * sizeof(float));
    else memcpy(y, buffer_at(token->sequence, op->index, 0) + slot * size, size * sizeof(float));
}

// Takes token number `t` through the run's operations.
static void run_token(const void *job, i64 t, int thread) {
    const Run *run = job;
    const Token *token = run->tokens + t;
    for (const Operation *op = run->op; op < run->end; op++) {
        float *const at[] = {address(run, &op->y, t), address(run, &op->a, t), address(run, &op->b, t), address(run, &op->c, t)};
        switch (op->kind) {
#define OWN_LOOP(kind) case kind: run_axes(op, at, kind); break;
            OWN_LOOP(COPY) OWN_LOOP(EXP) OWN_LOOP(SIGMOID) OWN_LOOP(SILU) OWN_LOOP(TANH) OWN_LOOP(GELU) OWN_LOOP(GELU_TANH)
            OWN_LOOP(ADD) OWN_LOOP(SUBTRACT) OWN_LOOP(MULTIPLY) OWN_LOOP(DIVIDE) OWN_LOOP(MAXIMUM) OWN_LOOP(MINIMUM)
            OWN_LOOP(SUM) OWN_LOOP(SUM_OF_SQUARES) OWN_LOOP(TOP_K)
        case GATHER: case SCATTER: run_axes(op, at, GATHER); break;
        case STORE: case STORE_NEW: if (op->kind == STORE || token->node >= 0) store(op, token, at[1]); break;
        case LOAD: case LOAD_PARENT: load(op, token, at[0]); break;
        case LOAD_POSITION: memcpy(at[0], run->pass->by_position + token->position * op->sizes[2], op->sizes[2] * sizeof(float)); break;
        default: run_axes(op, at, WHERE);  // lane by lane
        }
    }
}
