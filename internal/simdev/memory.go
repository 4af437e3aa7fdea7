package simdev

import (
	"fmt"
	"syscall"
	"time"
	"unsafe"

	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/verbs"
)

// SetLockLimit sets the host's RLIMIT_MEMLOCK.
func (h *Host) SetLockLimit(bytes int64) { h.set(&h.lockLimit, bytes) }

// SetCgroupLimit sets what Memory reports. Nothing enforces it.
func (h *Host) SetCgroupLimit(bytes int64) { h.set(&h.cgroupLimit, bytes) }

// PinElsewhere sets how much other libraries of the process have pinned.
func (h *Host) PinElsewhere(bytes int64) { h.set(&h.pinnedElsewhere, bytes) }

// SetPageSize sets the unit in which the host's kernel counts pinned memory. Call it
// before anything is pinned.
func (h *Host) SetPageSize(bytes int64) { h.set(&h.pageSize, bytes) }

func (h *Host) set(field *int64, bytes int64) {
	h.f.mu.Lock()
	defer h.f.unlock()
	*field = bytes
}

// Memory implements [verbs.Driver].
func (h *Host) Memory() verbs.Memory {
	h.f.mu.Lock()
	defer h.f.unlock()
	return verbs.Memory{LockLimit: h.lockLimit, Cgroup: h.cgroupLimit, Pinned: h.pinned()}
}

func (h *Host) pinned() int64 { return h.live.Pinned + h.doorbellPages + h.pinnedElsewhere }

// pin charges bytes to the lock limit, if they fit.
func (h *Host) pin(bytes int64) bool {
	if bytes > 0 && h.pinned()+bytes > h.lockLimit {
		return false
	}
	h.live.Pinned += bytes
	return true
}

// wholePages is the size of the pages that size bytes at addr touch.
func (h *Host) wholePages(addr uint64, size int) int64 {
	page := uint64(h.pageSize)
	return int64((addr%page + uint64(size) + page - 1) / page * page)
}

// A keyTable maps an adapter's keys to memory. A key is a row's index and, in
// its low byte, how often the row was used, so that a stale key misses.
type keyTable struct {
	rows []keyRow
	free fifo.Queue[uint32] // These keys were given back, and their rows can be reused.
}

type keyRow struct {
	key    uint32
	region *region
	window *window
}

// remoteBit keeps a remote key from serving as a local one, and the reverse.
const remoteBit = 1 << 31

func (t *keyTable) full(limit int) bool { return len(t.rows)-t.free.Len() >= limit }

func (t *keyTable) add(r *region, w *window) uint32 {
	key := uint32(len(t.rows)+1) << 8
	if t.free.Len() > 0 {
		old := t.free.Pop()
		key = old&^0xff | (old+1)&0xff
	} else {
		t.rows = append(t.rows, keyRow{})
	}
	t.rows[key>>8-1] = keyRow{key, r, w}
	return key
}

func (t *keyTable) remove(key uint32) {
	t.rows[key>>8-1] = keyRow{}
	t.free.Push(key)
}

func (t *keyTable) find(key uint32) (*region, *window) {
	if i := key>>8 - 1; i < uint32(len(t.rows)) && t.rows[i].key == key {
		return t.rows[i].region, t.rows[i].window
	}
	return nil, nil
}

type region struct {
	handle
	d        *device
	mem      []byte
	base     uint64
	key      uint32
	access   verbs.Access
	requests int // This many requests that use it are posted and not yet completed.
	windows  int
}

func (d *device) Register(mem []byte, access verbs.Access) (verbs.Region, error) {
	time.Sleep(d.f.registerTime(len(mem)))
	d.f.mu.Lock()
	defer d.f.unlock()
	if err := d.begin(callRegister, syscall.ENOMEM); err != nil {
		return nil, err
	}
	h := d.a.host
	base := addressOf(mem)
	switch {
	case len(mem) == 0:
		return nil, d.misuse(d, syscall.EINVAL, "Register of no bytes")
	case int64(len(mem)) > d.a.MaxRegion:
		return nil, d.misuse(d, syscall.EINVAL, "Register of more bytes than a region can span")
	case access&(verbs.RemoteWrite|verbs.LocalWrite) == verbs.RemoteWrite:
		return nil, d.misuse(d, syscall.EINVAL, "Register with RemoteWrite but not LocalWrite")
	case access&verbs.RelaxedOrdering != 0 && d.a.RefusesRelaxed:
		return nil, syscall.EINVAL
	case h.lockLimit == 0:
		return nil, syscall.EPERM
	case d.a.keys.full(d.a.MaxKeys) || !h.pin(h.wholePages(base, len(mem))):
		return nil, syscall.ENOMEM
	}
	r := &region{handle: handle{f: d.f}, d: d, mem: mem, base: base, access: access}
	r.key = d.a.keys.add(r, nil)
	d.children++
	h.live.Regions++
	if access&verbs.RelaxedOrdering != 0 {
		h.live.Relaxed++
	}
	return r, nil
}

func (r *region) String() string { return fmt.Sprintf("%v region %#x", r.d, r.key) }
func (r *region) LKey() uint32   { return r.key }
func (r *region) RKey() uint32   { return r.key | remoteBit }

// span returns the bytes at addr, or nil unless all of them are in the region.
func (r *region) span(addr uint64, size uint32) []byte { return within(r.mem, addr, uint64(size)) }

func within(mem []byte, addr, size uint64) []byte {
	offset := addr - addressOf(mem)
	if offset > uint64(len(mem)) || size > uint64(len(mem))-offset {
		return nil
	}
	return mem[offset:][:size]
}

func addressOf(mem []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(mem)))) }

// release ends a request's use of r, which is nil if it had no buffer.
func (r *region) release() {
	if r != nil {
		r.requests--
	}
}

func (r *region) Close() error {
	time.Sleep(r.f.deregisterTime(r))
	r.f.mu.Lock()
	defer r.f.unlock()
	if err := r.usable(r, "Close"); err != nil {
		return err
	}
	if r.windows > 0 {
		return r.misuse(r, syscall.EINVAL, "closed under a bound window")
	}
	if r.requests > 0 {
		r.f.violate(r, fmt.Sprintf("closed under %d posted requests", r.requests))
	}
	r.closed = true
	r.d.a.keys.remove(r.key)
	r.d.children--
	live := &r.d.a.host.live
	live.Regions--
	if r.access&verbs.RelaxedOrdering != 0 {
		live.Relaxed--
	}
	live.Pinned -= r.d.a.host.wholePages(r.base, len(r.mem))
	r.mem = nil
	return r.d.teardownError()
}

// local returns the region that a request's buffer lies in, counting the
// request as a user. A buffer that the device would refuse gives nil.
func (q *qp) local(key uint32, addr uint64, size uint32, need verbs.Access) *region {
	r, _ := q.d.a.keys.find(key)
	switch {
	case r == nil || r.d != q.d:
		q.f.violate(q, fmt.Sprintf("bad lkey %#x", key))
	case r.span(addr, size) == nil:
		q.f.violate(q, fmt.Sprintf("%d bytes at offset %d are out of the bounds of a %d-byte region",
			size, int64(addr-r.base), len(r.mem)))
	case r.access&need != need:
		q.f.violate(q, fmt.Sprintf("buffer has rights %#x and needs %#x", r.access, need))
	default:
		r.requests++
		return r
	}
	return nil
}

// exposed returns the bytes that q's peer asks for, or nil if it may not.
func (q *qp) exposed(s *verbs.Send, need verbs.Access) []byte {
	r, w := q.d.a.keys.find(s.RKey ^ remoteBit)
	switch {
	case r != nil && r.d == q.d && r.access&need != 0:
		return r.span(s.RemoteAddr, s.Len)
	case w != nil && w.valid && w.qp == q && w.access&need != 0:
		return within(w.mem, s.RemoteAddr, uint64(s.Len))
	}
	return nil
}
