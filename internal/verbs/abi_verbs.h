// The part of libibverbs' ABI that verbline uses, so that it builds without the
// library's headers. TestABI compares all of it with them.
//
// A member whose name starts with "skip" stands for members that are not used.
// PREFIX ends a structure that is longer in the library. Context pointers are
// declared as integers, because they hold tags.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define PREFIX char skip_rest[0]

enum {
	IBV_TRANSPORT_IWARP = 1,
	IBV_LINK_LAYER_ETHERNET = 2,
	IBV_QPF_GRH_REQUIRED = 1 << 0,
	IBV_DEVICE_MEM_WINDOW_TYPE_2A = 1 << 23,
	IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24,
	IBV_MTU_256 = 1,
	IBV_MTU_4096 = 5,
	IBV_QPT_RC = 2,
	IBV_MW_TYPE_2 = 2,
	IBV_WR_BIND_MW = 8,
	IBV_SEND_INLINE = 1 << 3,

	IBV_EVENT_CQ_ERR = 0,
	IBV_EVENT_QP_FATAL = 1,
	IBV_EVENT_QP_REQ_ERR = 2,
	IBV_EVENT_QP_ACCESS_ERR = 3,
	IBV_EVENT_COMM_EST = 4,
	IBV_EVENT_SQ_DRAINED = 5,
	IBV_EVENT_PATH_MIG = 6,
	IBV_EVENT_PATH_MIG_ERR = 7,
	IBV_EVENT_QP_LAST_WQE_REACHED = 16,
};

struct ibv_pd;
struct _compat_ibv_port_attr;

struct ibv_device {
	void *skip_ops[2];
	int skip_node_type;
	int transport_type;
	char name[64];
	char skip_uverbs[64 + 256];
	char ibdev_path[256];
};

struct ibv_device_attr {
	uint64_t skip_identity[10];
	uint64_t max_mr_size;
	uint64_t skip_page_sizes;
	uint32_t vendor_id;
	uint32_t skip_part[3];
	int max_qp_wr;
	unsigned device_cap_flags;
	int skip_sge[3];
	int max_cqe;
	int skip_mr[2];
	int max_qp_rd_atom;
	int skip_ee[2];
	int max_qp_init_rd_atom;
	int skip_others[16];
	uint8_t skip_pkeys[3];
	uint8_t phys_port_cnt;
};

struct ibv_port_attr {
	uint32_t state;
	uint32_t skip_max_mtu;
	uint32_t active_mtu;
	int gid_tbl_len;
	uint32_t skip_caps;
	uint32_t max_msg_sz;
	uint32_t skip_counters[2];
	uint16_t pkey_tbl_len;
	uint16_t lid;
	uint8_t skip_subnet[10];
	uint8_t link_layer;
	uint8_t flags;
	PREFIX; // all that the exported ibv_query_port fills
};

union ibv_gid {
	uint8_t raw[16];
	uint64_t skip_align;
};

struct ibv_gid_entry {
	union ibv_gid gid;
	uint32_t skip_position[2];
	uint32_t gid_type;
	uint32_t skip_ifindex;
};

struct ibv_mr {
	void *skip_owners[2];
	uintptr_t addr;
	size_t length;
	uint32_t skip_handle;
	uint32_t lkey;
	uint32_t rkey;
};

struct ibv_mw {
	struct ibv_context *context;
	void *skip_pd;
	uint32_t rkey;
	uint32_t skip_handle[2];
};

struct ibv_comp_channel {
	void *skip_context;
	int fd;
	int skip_refcnt;
};

struct ibv_cq {
	struct ibv_context *context;
	struct ibv_comp_channel *channel;
	uintptr_t cq_context;
	PREFIX;
};

struct ibv_qp {
	struct ibv_context *context;
	uintptr_t qp_context;
	void *skip_owners[4];
	uint32_t handle;
	uint32_t qp_num;
	PREFIX;
};

struct ibv_async_event {
	union {
		struct ibv_cq *cq;
		struct ibv_qp *qp;
	} element;
	uint32_t event_type;
};

struct ibv_qp_cap {
	uint32_t max_send_wr;
	uint32_t max_recv_wr;
	uint32_t max_send_sge;
	uint32_t max_recv_sge;
	uint32_t max_inline_data;
};

struct ibv_qp_init_attr {
	uintptr_t qp_context;
	struct ibv_cq *send_cq;
	struct ibv_cq *recv_cq;
	void *skip_srq;
	struct ibv_qp_cap cap;
	uint32_t qp_type;
	int skip_sig_all;
};

struct ibv_global_route {
	union ibv_gid dgid;
	uint32_t flow_label;
	uint8_t sgid_index;
	uint8_t hop_limit;
	uint8_t traffic_class;
};

struct ibv_ah_attr {
	struct ibv_global_route grh;
	uint16_t dlid;
	uint8_t sl;
	uint8_t src_path_bits;
	uint8_t static_rate;
	uint8_t is_global;
	uint8_t port_num;
};

struct ibv_qp_attr {
	uint32_t qp_state;
	uint32_t skip_cur_state;
	uint32_t path_mtu;
	uint32_t skip_qkey[2];
	uint32_t rq_psn;
	uint32_t sq_psn;
	uint32_t dest_qp_num;
	uint32_t qp_access_flags;
	struct ibv_qp_cap skip_cap;
	struct ibv_ah_attr ah_attr;
	struct ibv_ah_attr skip_alt_path;
	uint16_t pkey_index;
	uint8_t skip_draining[4];
	uint8_t max_rd_atomic;
	uint8_t max_dest_rd_atomic;
	uint8_t min_rnr_timer;
	uint8_t port_num;
	uint8_t timeout;
	uint8_t retry_cnt;
	uint8_t rnr_retry;
	uint8_t skip_alt_port[2];
	uint32_t skip_rate_limit;
};

struct ibv_sge {
	uint64_t addr;
	uint32_t length;
	uint32_t lkey;
};

struct ibv_recv_wr {
	uint64_t wr_id;
	struct ibv_recv_wr *next;
	struct ibv_sge *sg_list;
	int num_sge;
};

struct ibv_mw_bind_info {
	struct ibv_mr *mr;
	uint64_t addr;
	uint64_t length;
	unsigned mw_access_flags;
};

struct ibv_send_wr {
	uint64_t wr_id;
	struct ibv_send_wr *next;
	struct ibv_sge *sg_list;
	int num_sge;
	uint32_t opcode;
	unsigned send_flags;
	uint32_t imm_data;
	union {
		struct {
			uint64_t remote_addr;
			uint32_t rkey;
		} rdma;
		struct {
			uint64_t skip_operands[3];
			uint32_t skip_rkey;
		} skip_atomic;
	} wr;
	uint32_t skip_xrc;
	struct {
		struct ibv_mw *mw;
		uint32_t rkey;
		struct ibv_mw_bind_info bind_info;
	} bind_mw;
};

struct ibv_wc {
	uint64_t wr_id;
	uint32_t status;
	uint32_t skip_opcode;
	uint32_t vendor_err;
	uint32_t byte_len;
	uint32_t skip_source[6];
};

// These calls are not symbols: every program reaches them through this table.
struct ibv_context_ops {
	void *skip_device[7];
	struct ibv_mw *(*alloc_mw)(struct ibv_pd *, uint32_t type);
	void *skip_bind_mw;
	int (*dealloc_mw)(struct ibv_mw *);
	void *skip_create_cq;
	int (*poll_cq)(struct ibv_cq *, int, struct ibv_wc *);
	int (*req_notify_cq)(struct ibv_cq *, int solicited_only);
	void *skip_queues[12];
	int (*post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **bad);
	int (*post_recv)(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **bad);
	void *skip_datagrams[5];
};

struct ibv_context {
	struct ibv_device *device;
	struct ibv_context_ops ops;
	int cmd_fd;
	int async_fd;
	int num_comp_vectors;
	PREFIX;
};

// X(symbol version, result, name, parameters, arguments)
#define VERBS_SYMBOLS(X) \
	X("IBVERBS_1.1", struct ibv_device **, ibv_get_device_list, (int *n), (n)) \
	X("IBVERBS_1.1", void, ibv_free_device_list, (struct ibv_device **l), (l)) \
	X("IBVERBS_1.1", uint64_t, ibv_get_device_guid, (struct ibv_device *d), (d)) \
	X("IBVERBS_1.1", struct ibv_context *, ibv_open_device, (struct ibv_device *d), (d)) \
	X("IBVERBS_1.1", int, ibv_close_device, (struct ibv_context *c), (c)) \
	X("IBVERBS_1.1", int, ibv_query_device, (struct ibv_context *c, struct ibv_device_attr *a), (c, a)) \
	X("IBVERBS_1.1", int, ibv_query_port, (struct ibv_context *c, uint8_t port, struct _compat_ibv_port_attr *a), (c, port, a)) \
	X("IBVERBS_1.1", int, ibv_query_gid, (struct ibv_context *c, uint8_t port, int i, union ibv_gid *g), (c, port, i, g)) \
	X("IBVERBS_1.1", int, ibv_query_pkey, (struct ibv_context *c, uint8_t port, int i, uint16_t *k), (c, port, i, k)) \
	X("IBVERBS_1.1", int, ibv_get_async_event, (struct ibv_context *c, struct ibv_async_event *e), (c, e)) \
	X("IBVERBS_1.1", void, ibv_ack_async_event, (struct ibv_async_event *e), (e)) \
	X("IBVERBS_1.1", struct ibv_pd *, ibv_alloc_pd, (struct ibv_context *c), (c)) \
	X("IBVERBS_1.1", int, ibv_dealloc_pd, (struct ibv_pd *p), (p)) \
	X("IBVERBS_1.1", struct ibv_mr *, ibv_reg_mr, (struct ibv_pd *p, uintptr_t addr, size_t n, int access), (p, addr, n, access)) \
	X("IBVERBS_1.1", int, ibv_dereg_mr, (struct ibv_mr *m), (m)) \
	X("IBVERBS_1.0", struct ibv_comp_channel *, ibv_create_comp_channel, (struct ibv_context *c), (c)) \
	X("IBVERBS_1.0", int, ibv_destroy_comp_channel, (struct ibv_comp_channel *ch), (ch)) \
	X("IBVERBS_1.1", struct ibv_cq *, ibv_create_cq, (struct ibv_context *c, int n, uintptr_t tag, struct ibv_comp_channel *ch, int vector), (c, n, tag, ch, vector)) \
	X("IBVERBS_1.1", int, ibv_destroy_cq, (struct ibv_cq *q), (q)) \
	X("IBVERBS_1.1", int, ibv_get_cq_event, (struct ibv_comp_channel *ch, struct ibv_cq **q, void **tag), (ch, q, tag)) \
	X("IBVERBS_1.1", void, ibv_ack_cq_events, (struct ibv_cq *q, unsigned n), (q, n)) \
	X("IBVERBS_1.1", struct ibv_qp *, ibv_create_qp, (struct ibv_pd *p, struct ibv_qp_init_attr *a), (p, a)) \
	X("IBVERBS_1.1", int, ibv_modify_qp, (struct ibv_qp *q, struct ibv_qp_attr *a, int mask), (q, a, mask)) \
	X("IBVERBS_1.1", int, ibv_query_qp, (struct ibv_qp *q, struct ibv_qp_attr *a, int mask, struct ibv_qp_init_attr *init), (q, a, mask, init)) \
	X("IBVERBS_1.1", int, ibv_destroy_qp, (struct ibv_qp *q), (q))

#define OPTIONAL_VERBS_SYMBOLS(X) \
	X("IBVERBS_1.11", int, _ibv_query_gid_ex, (struct ibv_context *c, uint32_t port, uint32_t i, struct ibv_gid_entry *e, uint32_t flags, size_t size), (c, port, i, e, flags, size))
