package rdma

import (
	"math/bits"
	"syscall"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/verbs"
)

// A Target is memory that one queue pair's peer may reach. Its key opens nothing else.
type Target struct {
	region      // It has the target's bytes, and the registration that they lie in.
	pin    *Pin // If it is nil, the region was made for this target.
	mw     verbs.Window
	key    uint32
	rights verbs.Access
}

// Expose lends the peer a target of between least and most bytes, a power of
// two. Beyond least, it takes no more than a third of what is left to lend.
//
// Where the device has memory windows, the key works only through this queue
// pair, once [QueuePair.Bind] has been called. Elsewhere it works for any
// connected peer that guesses it. The target must be closed before q is.
func (q *QueuePair) Expose(least, most int) (*Target, error) {
	if q.isZero() {
		return nil, zeroError(q)
	}
	return q.dev.expose(least, most, 0)
}

func (d *device) expose(least, most int, ordering verbs.Access) (*Target, error) {
	return d.newTarget(verbs.RemoteWrite, d.hasWindows(), func(t *Target, useMW bool) (err error) {
		access := verbs.RemoteWrite
		if useMW {
			access = verbs.WindowBind
		}
		t.region, err = d.lendShare(least, most, access|verbs.LocalWrite|ordering)
		return err
	})
}

// Grant gives the peer a key to part, which lies in m, with the given rights. In
// other ways it is like [QueuePair.Expose]. The target must be closed before m is.
//
// Memory windows share m's registrations, which outlast them as after [Pin.Release].
func (q *QueuePair) Grant(m *Memory, part []byte, read, write bool) (*Target, error) {
	if q.isZero() {
		return nil, zeroError(q)
	}
	if m.isZero() {
		return nil, zeroError(m)
	}
	t, err := q.dev.grant(m, part, card.Grant{Read: read, Write: write}, false)
	return t, asNoLoan(err)
}

// grant returns errSlow if it is urgent, and would take long.
func (d *device) grant(m *Memory, part []byte, g card.Grant, urgent bool) (*Target, error) {
	var rights verbs.Access
	if g.Read {
		rights |= verbs.RemoteRead
	}
	if g.Write {
		rights |= verbs.RemoteWrite
	}
	switch {
	case len(part) == 0:
		return nil, opError("register no bytes", d.name, syscall.EINVAL)
	case int64(len(part)) > d.attr.MaxRegion:
		return nil, card.ErrNeverFits
	}
	return d.newTarget(rights, d.bindsOver(m) && int64(len(part)) <= d.attr.MaxBind, func(t *Target, useMW bool) error {
		n := need{
			part: part, exact: !useMW || d.attr.WindowsUnbounded, relaxed: g.ForMessage,
			urgent: urgent, explain: !g.ForMessage && !g.Again, again: g.Again, further: g.Further,
		}
		if !useMW {
			n.rights, n.private = rights, !g.ShareKey
		}
		p, err := d.pin(m, n)
		if err != nil {
			return err
		}
		t.pin, t.region = p, region{dev: d, mem: part, raw: p.pieceAt(addressOf(part)).raw}
		return nil
	})
}

func (d *device) bindsOver(m *Memory) bool { return d.hasWindows() && !m.readOnly }

// keyBits returns the logarithm of the size of the parts into which n bytes of m are best
// cut, each with a key of its own. It returns 0 if one key will do.
func (d *device) keyBits(m *Memory, n int) int {
	most := d.attr.MaxRegion
	if int64(len(m.bytes)) > most {
		most = 1 << d.pieceBits()
	}
	if d.bindsOver(m) {
		most = min(most, d.attr.MaxBind)
	}
	if int64(n) <= most {
		return 0
	}
	return bits.Len64(uint64(most)) - 1
}

// Landing returns memory for a bounce ring: the local side of q's own READs and
// WRITEs, when the caller's bytes are not pinned. It is sized as by
// [QueuePair.Expose]. A pool's buffer would not do, because iWARP needs remote-write
// rights on the destination of a READ.
func (q *QueuePair) Landing(least, most int) (*Target, error) {
	if q.isZero() {
		return nil, zeroError(q)
	}
	var rights verbs.Access
	if q.dev.attr.IWARP {
		rights = verbs.RemoteWrite
	}
	return q.dev.newTarget(rights, false, func(t *Target, _ bool) (err error) {
		t.region, err = q.dev.lendShare(least, most, rights|verbs.LocalWrite|relaxed)
		return err
	})
}

// lendShare pins a loan that, beyond least, takes at most a third of what is left.
func (d *device) lendShare(least, most int, access verbs.Access) (region, error) {
	b := &d.host.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	share := b.makeRoom(3*int64(most), ownLoans) / 3
	return b.newRegion(d, least, int(min(int64(most), share)), access, ownLoans)
}

// newTarget opens the memory that register gives the target.
func (d *device) newTarget(rights verbs.Access, useMW bool, register func(t *Target, useMW bool) error) (*Target, error) {
	t := &Target{rights: rights}
	if err := register(t, useMW); err != nil {
		return nil, err
	}
	t.key = t.raw.RKey()
	if !useMW {
		return t, nil
	}
	var err error
	t.mw, err = d.newWindow()
	if t.mw != nil {
		return t, nil
	}
	t.Close()
	if err != nil {
		return nil, err
	}
	return d.newTarget(rights, false, register)
}

// NeedsBind reports whether t is reached through a memory window.
func (t *Target) NeedsBind() bool { return notNil(t).mw != nil }

// Bind posts the unsignalled request that binds t's memory window. It takes a place
// in the send queue, and the peer can use the key once a later send has reached it.
func (q *QueuePair) Bind(id uint64, t *Target) (err error) {
	if q.isZero() {
		return zeroError(q)
	}
	if t.isZero() {
		return zeroError(t)
	}
	t.key, err = q.qp.Bind(id, t.mw, t.raw, t.mem, t.rights)
	return opError("bind a memory window", q.dev.name, err)
}

// Bytes returns the target's memory. The peer may change it at any time.
func (t *Target) Bytes() []byte { return notNil(t).mem }

// Addr returns the address that the peer writes to.
func (t *Target) Addr() uint64 { return addressOf(notNil(t).mem) }

// Key returns the key that the peer writes with.
func (t *Target) Key() uint32 { return notNil(t).key }

// LKey returns the key for this side's own work requests.
func (t *Target) LKey() uint32 { return made(t).raw.LKey() }

// Close revokes the key, and unmaps memory that was mapped for it. Call it once.
func (t *Target) Close() {
	made(t)
	if t.mw != nil {
		_ = t.mw.Close() // It fails only on a removed device.
	}
	if t.pin != nil {
		t.pin.Release()
	} else {
		t.close()
	}
}
