//go:build linux && cgo

#include "shim.h"

enum {
	BATCH = 64,	  // This many requests or completions go on the stack at a time.
	ACK_BATCH = 1024, // Acknowledging events takes a lock, so it is done rarely.
};

static inline size_t batch(size_t n)
{
	return n < BATCH ? n : BATCH;
}

static int post_recvs(struct ibv_qp *qp, const struct vl_recv *r, size_t n)
{
	struct ibv_recv_wr wr[BATCH], *bad;
	struct ibv_sge sge[BATCH];

	for (size_t i = 0; i < n; i++, r++) {
		sge[i] = (struct ibv_sge){r->addr, r->len, r->lkey};
		wr[i] = (struct ibv_recv_wr){r->id, &wr[i + 1], &sge[i], 1};
	}
	wr[n - 1].next = NULL;
	return qp->context->ops.post_recv(qp, wr, &bad);
}

static int post_sends(struct ibv_qp *qp, const struct vl_send *s, size_t n,
		      const uint8_t *inline_data, size_t ninline)
{
	struct ibv_send_wr wr[BATCH], *bad;
	struct ibv_sge sge[BATCH];

	for (size_t i = 0; i < n; i++, s++) {
		sge[i] = (struct ibv_sge){s->addr, s->len, s->lkey};
		if (s->flags & IBV_SEND_INLINE) {
			if (s->addr > ninline || s->len > ninline - s->addr)
				return EINVAL;
			sge[i].addr += (uintptr_t)inline_data;
		}
		// The members left unset belong to other opcodes.
		wr[i].wr_id = s->id;
		wr[i].next = &wr[i + 1];
		wr[i].sg_list = &sge[i];
		wr[i].num_sge = s->len != 0;
		wr[i].opcode = s->op;
		wr[i].send_flags = s->flags;
		wr[i].imm_data = 0;
		wr[i].wr.rdma.remote_addr = s->remote_addr;
		wr[i].wr.rdma.rkey = s->rkey;
	}
	wr[n - 1].next = NULL;
	return qp->context->ops.post_send(qp, wr, &bad);
}

int vl_post(uintptr_t handle, const struct vl_recv *recvs, size_t nrecvs, const struct vl_send *sends,
	    size_t nsends, const uint8_t *inline_data, size_t ninline)
{
	struct ibv_qp *qp = (struct ibv_qp *)handle;
	int result = 0;

	errno = 0;
	for (size_t i = 0; i < nrecvs && !result; i += BATCH)
		result = post_recvs(qp, recvs + i, batch(nrecvs - i));
	for (size_t i = 0; i < nsends && !result; i += BATCH)
		result = post_sends(qp, sends + i, batch(nsends - i), inline_data, ninline);
	return vl_error(result);
}

int vl_poll(uintptr_t handle, struct vl_completion *out, size_t n)
{
	struct ibv_cq *cq = (struct ibv_cq *)handle;
	struct ibv_wc wc[BATCH];
	int total = 0, got;

	do {
		got = cq->context->ops.poll_cq(cq, batch(n - total), wc);
		if (got < 0) // This is a provider's own code, not an error number.
			return total ? total : -VL_NO_ERRNO;
		for (int i = 0; i < got; i++)
			out[total++] = (struct vl_completion){wc[i].wr_id, wc[i].status,
							      wc[i].vendor_err, wc[i].byte_len, 0};
	} while (got == BATCH && (size_t)total < n);
	return total;
}

static int take_event(struct vl_waiter *w)
{
	struct ibv_cq *cq = (struct ibv_cq *)w->cq;
	void *tag;

	if (ibv_get_cq_event(cq->channel, &cq, &tag))
		return vl_error(-1);
	w->armed = false;
	if (++w->unacked == ACK_BATCH) {
		ibv_ack_cq_events(cq, w->unacked);
		w->unacked = 0;
	}
	return 0;
}

// take_events empties the channel, and returns the error that ended that.
static int take_events(struct vl_waiter *w)
{
	int err;

	do {
		errno = 0;
		err = take_event(w);
	} while (!err);
	return err;
}

// Until an event has been taken, qedr's provider arms the queue again at every
// poll that finds something. A stream would then raise an interrupt for each
// poll, and leave its event in the kernel's memory.
int vl_poll_and_disarm(struct vl_waiter *w, struct vl_completion *out, size_t n)
{
	int got = vl_poll(w->cq, out, n);

	if (got > 0 && w->armed)
		take_events(w); // A failure comes again at the next wait.
	return got;
}

// The last poll before qedr's event was taken may have raised one more.
static int poll_or_arm_qedr(struct vl_waiter *w, struct vl_completion *out, size_t n)
{
	struct ibv_cq *cq = (struct ibv_cq *)w->cq;
	int got = vl_poll_and_disarm(w, out, n), err;
	if (got)
		return got;

	if ((err = take_events(w)) != EAGAIN)
		return -err;
	if (w->armed)
		return 0; // The event is still to come.
	errno = 0;
	if ((err = cq->context->ops.req_notify_cq(cq, 0)))
		return -vl_error(err);
	w->armed = true;
	return vl_poll_and_disarm(w, out, n);
}

// Every arm is paired with the taking of one event, so events cannot pile up.
// The event is taken just before the next arm, and not on waking, which keeps a
// system call from between a message and its reader. It cannot be left any
// longer: mlx4 and mlx5 number each arm by the events taken so far.
int vl_poll_or_arm(struct vl_waiter *w, struct vl_completion *out, size_t n)
{
	if (w->rearms)
		return poll_or_arm_qedr(w, out, n);

	struct ibv_cq *cq = (struct ibv_cq *)w->cq;
	int got = vl_poll(w->cq, out, n), err;
	if (got)
		return got;

	errno = 0;
	if (w->armed && (err = take_event(w)))
		return err == EAGAIN ? 0 : -err; // EAGAIN means that the event is still to come.
	if ((err = cq->context->ops.req_notify_cq(cq, 0)))
		return -vl_error(err);
	w->armed = true;
	return vl_poll(w->cq, out, n); // Arming covers only later completions.
}
