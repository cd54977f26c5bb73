// Runs a program over the tokens of a pass, in one call.
#include "vectors.h"
#include "threads.h"
#include "dots.h"
#include "tiles.h"
#include "twelve.h"
#include "groups.h"
#include "rounded.h"
#include "amx.h"
#include "lora.h"
#include "matmul.h"
#include "quantize.h"
#include "convert.h"
#include "tokens.h"
#include "elementwise.h"
#include "experts.h"
#include "attention.h"
#include "recurrent.h"
#include "rounds.h"

typedef struct {
    const Run *run;
    char *scratch;
} Embedding;

static void embed_token(const void *shared, i64 t, int thread) {
    const Embedding *job = shared;
    const Operation *op = job->run->op;
    const Matrix *m = op->details;
    const i64 token = to_place(*address(job->run, &op->a, t), m->outputs);
    const Pair *w = read_panel(job->scratch + thread * scratch_bytes(m), m, token / PANEL);
    copy_lane(address(job->run, &op->y, t), w, token % PANEL, m->inputs);
}

static i64 embed(Team *team, const Run *run) {
    const Embedding job = {run, allocate(team->seats * scratch_bytes(run->op->details))};
    if (!job.scratch) return NO_MEMORY;
    share(team, embed_token, &job, run->count);
    return free(job.scratch), DONE;
}

// Neighbours that read the same input are done together. It moves `run->end` past them.
static i64 multiply_together(Team *team, Run *run, const Operation *last) {
    const Operand *x = &run->op->a;
    Matmul matmuls[MOST_MATMULS];
    i64 count = 0;
    for (const Operation *op = run->op; op < last && count < MOST_MATMULS; run->end = ++op) {
        if (op->kind != MATMUL || op->a.space != x->space || op->a.offset != x->offset || op->sizes[2] != run->op->sizes[2]) break;
        matmuls[count++] = (Matmul){address(run, &op->y, 0), stride_of(run, &op->y), op->details};
    }
    return multiply(team, address(run, x, 0), stride_of(run, x), run->count, run->precision, matmuls, count);
}

static i64 run_operations(Team *team, Run *run) {
    const Operation *last = run->program->operations + run->program->count;
    i64 outcome = DONE;
    for (run->op = run->program->operations; run->op < last && outcome == DONE; run->op = run->end) {
        run->end = run->op + 1;
        switch (run->op->kind) {
        case EMBED: outcome = embed(team, run); break;
        case MATMUL: outcome = multiply_together(team, run, last); break;
        case DENSE_MATMUL: share(team, multiply_dense_piece, run, CEILING(run->op->sizes[1], 8)); break;
        case ROUTED_MATMUL: outcome = multiply_routed(team, run); break;
        case ATTEND: outcome = attend_by_sight(team, run); break;
        case CONVOLVE: case SCAN: outcome = recur(team, run); break;
        default:
            while (run->end < last && run->end->kind < EMBED) run->end++;
            share_rows(team, run_token, run, run->count);
        }
    }
    return outcome;
}

i64 run_program(const Program *program, const Pass *pass, i64 threads, i64 precision) {
    Run run = {program, pass, .precision = precision};
    i64 result = open_run(&run);
    if (result == DONE && run.count) result = WITH_TEAM(threads, run_operations(team, &run));
    return free(run.scratch), result;
}
