//go:build linux && cgo

#include "shim.h"

// vl_alloc_mw fails with NULL and errno.
struct ibv_mw *vl_alloc_mw(struct ibv_context *context, struct ibv_pd *pd)
{
	if (!context->ops.alloc_mw) {
		errno = EOPNOTSUPP;
		return NULL;
	}
	return context->ops.alloc_mw(pd, IBV_MW_TYPE_2);
}

int vl_dealloc_mw(struct ibv_mw *mw)
{
	errno = 0;
	return vl_error(mw->context->ops.dealloc_mw(mw));
}

int vl_bind_mw(struct ibv_qp *qp, uint64_t id, struct ibv_mw *mw, struct ibv_mr *mr, uint64_t addr, uint64_t len,
	       unsigned access)
{
	// The low byte of a key is the caller's to choose; the rest names the memory window.
	uint32_t rkey = (mw->rkey & ~0xffu) | ((mw->rkey + 1) & 0xffu);
	struct ibv_send_wr *bad, wr = {
		.wr_id = id,
		.opcode = IBV_WR_BIND_MW,
		.bind_mw = {mw, rkey, {mr, addr, len, access}},
	};

	errno = 0;
	int result = qp->context->ops.post_send(qp, &wr, &bad);
	if (!result)
		mw->rkey = rkey; // The provider finds the memory window by this key at the next bind.
	return vl_error(result);
}
