package simdev

import (
	"fmt"
	"net/netip"

	"github.com/verbline/verbline/internal/verbs"
)

// run carries r out. answered is false if the request would be lost on the way.
func (q *qp) run(r *request) (status verbs.Status, answered bool) {
	switch {
	case r.status != verbs.Success:
		return r.status, true
	case r.Op == opBind:
		return r.window.activate(), true
	case r.region != nil && r.region.closed:
		return verbs.LocalProtectionError, true
	}
	p := q.reach()
	if p == nil || q.f.holds(q, p, r) {
		return 0, false
	}
	if !q.d.a.IWARP {
		size, from := int(r.Len), q
		if r.Op == verbs.OpRead {
			from = p
		}
		if packet := min(size, from.attr.MTU); !q.d.a.passes(packet) || !p.d.a.passes(packet) {
			return 0, false // A port drops packets of that size.
		}
		if q.attr.MTU != p.attr.MTU && size > min(q.attr.MTU, p.attr.MTU) {
			p.abort(verbs.EventQPRequestError)
			return verbs.RemoteInvalidRequest, true
		}
	}
	r.onWire = !q.loopsBack()
	if !p.gotPacket && p.attr.State == verbs.StateRTR {
		p.d.raise(verbs.EventCommEstablished, p.tag)
	}
	p.gotPacket = true
	if r.Op == verbs.OpSend {
		return p.receive(r.data), true
	}
	return p.serve(r), true
}

// reach returns the queue pair that would hear q now and could answer, or nil.
func (q *qp) reach() *qp {
	if q.loopsBack() && q.d.a.NoLoopback || !q.loopsBack() && q.path() != pathOpen {
		return nil
	}
	if q.peer == nil && !q.d.a.IWARP {
		if p := q.target(); p != nil && p.target() == q && q.agrees(p) {
			q.peer, p.peer = p, q
		}
	}
	p := q.peer
	if p == nil || p.dead() || p.attr.RecvPSN != q.attr.SendPSN || !q.online() || !p.online() {
		return nil
	}
	return p
}

func (q *qp) online() bool { return !q.d.removed && q.d.a.state == verbs.PortActive }

// target returns the queue pair that q's attributes point at, or nil.
func (q *qp) target() *qp {
	path := &q.attr.Path
	to := q.f.byAddr[netip.AddrFrom16(path.DGID).Unmap()]
	if q.d.a.InfiniBand {
		i := int(path.DLID) - 1
		if i < 0 || i >= len(q.f.adapters) || path.Global && to != q.f.adapters[i] {
			return nil
		}
		to = q.f.adapters[i]
		if to.GRHRequired && !path.Global {
			return nil // Virtual functions share a LID, and only the GID tells them apart.
		}
	}
	if to == nil || !q.d.a.speaks(to) {
		return nil
	}
	return to.qps[q.attr.DestQP]
}

// agrees reports whether the two share a partition and, on RoCE, a version and
// a pair of addresses.
func (q *qp) agrees(p *qp) bool {
	qKey, pKey := q.d.a.PKeys[q.attr.PKeyIndex], p.d.a.PKeys[p.attr.PKeyIndex]
	if (qKey^pKey)&^fullMember != 0 || qKey&^fullMember == 0 || (qKey|pKey)&fullMember == 0 {
		return false
	}
	if q.d.a.InfiniBand {
		return true
	}
	qGID, pGID := q.d.a.gids[q.attr.Path.SGIDIndex], p.d.a.gids[p.attr.Path.SGIDIndex]
	return qGID.Type == pGID.Type && qGID.GID == p.attr.Path.DGID && pGID.GID == q.attr.Path.DGID &&
		netip.AddrFrom16(qGID.GID).Is4In6() == netip.AddrFrom16(pGID.GID).Is4In6()
}

// receive takes a SEND, and returns its sender's status.
func (q *qp) receive(data []byte) verbs.Status {
	if q.recvs.Len() == 0 {
		// Whatever rnr_retry says: on iWARP there is no second try.
		q.f.violate(q, fmt.Sprintf("a send of %d bytes found no receive", len(data)))
		if q.d.a.IWARP {
			q.abort(verbs.EventQPFatal)
		}
		return verbs.RNRRetryExceeded
	}
	r := q.recvs.Front()
	size := uint32(len(data))
	switch {
	case size > r.size:
		q.f.violate(q, fmt.Sprintf("a receive of %d bytes is too small for %d", r.size, size))
		q.received(verbs.LocalLengthError, 0)
		q.fail()
		return verbs.RemoteInvalidRequest
	case size == 0:
	case r.region == nil || r.region.closed:
		q.received(verbs.LocalProtectionError, 0)
		q.fail()
		return verbs.RemoteOperationError
	default:
		copy(r.region.mem[r.addr-r.region.base:], data)
	}
	q.received(verbs.Success, size)
	return verbs.Success
}

// received completes the oldest receive.
func (q *qp) received(status verbs.Status, size uint32) {
	r := q.recvs.Pop()
	r.region.release()
	q.cq.add(entry{id: r.id, qp: q, status: status, size: size})
}

// serve takes a WRITE or a READ, and returns its sender's status.
func (q *qp) serve(r *request) verbs.Status {
	need := verbs.RemoteWrite
	if r.Op == verbs.OpRead {
		need = verbs.RemoteRead
		if n := q.peer.readsInFlight(); n > int(q.attr.MaxReadsIn) {
			q.f.violate(q, fmt.Sprintf("%d READs at once exceed the read depth of %d", n, q.attr.MaxReadsIn))
			q.abort(verbs.EventQPRequestError)
			return verbs.RemoteInvalidRequest
		}
	}
	if q.attr.Access&need == 0 {
		q.abort(verbs.EventQPRequestError)
		return verbs.RemoteInvalidRequest
	}
	if r.Len == 0 {
		return verbs.Success // No key is checked for an empty request.
	}
	mem := q.exposed(&r.Send, need)
	switch {
	case mem == nil:
		q.abort(verbs.EventQPAccessError)
		return verbs.RemoteAccessError
	case r.Op == verbs.OpRead:
		copy(r.data, mem)
	default:
		copy(mem, r.data)
	}
	return verbs.Success
}

// readsInFlight counts the READ being delivered and those still unanswered,
// less any that hardware would have held back.
func (q *qp) readsInFlight() int {
	n := 1
	for i := range q.delivered {
		if q.sends.At(i).Op == verbs.OpRead {
			n++
		}
	}
	return min(n, int(q.attr.MaxReadsOut))
}
