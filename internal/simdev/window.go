package simdev

import (
	"fmt"
	"syscall"

	"github.com/verbline/verbline/internal/verbs"
)

type window struct {
	handle
	d   *device
	key uint32

	// These are set when a bind is posted, and take effect once it has run.
	qp     *qp
	region *region
	mem    []byte
	access verbs.Access
	valid  bool
}

func (d *device) NewWindow() (verbs.Window, error) {
	d.f.mu.Lock()
	defer d.f.unlock()
	if err := d.begin(callNewWindow, syscall.ENOMEM); err != nil {
		return nil, err
	}
	if !d.a.Windows {
		return nil, syscall.EOPNOTSUPP
	}
	if d.a.keys.full(d.a.MaxKeys) {
		return nil, syscall.ENOMEM
	}
	w := &window{handle: handle{f: d.f}, d: d}
	w.key = d.a.keys.add(nil, w)
	d.children++
	d.a.host.live.Windows++
	return w, nil
}

func (w *window) String() string { return fmt.Sprintf("%v window %#x", w.d, w.key) }

func (q *qp) Bind(id uint64, win verbs.Window, reg verbs.Region, mem []byte, access verbs.Access) (uint32, error) {
	q.enter()
	defer q.leave()
	if err := q.usable(q, "Bind"); err != nil {
		return 0, err
	}
	if err := q.d.a.host.faults.check(callBindWindow, q.d.a.PostErrno); err != nil {
		return 0, err
	}
	w, _ := win.(*window)
	r, _ := reg.(*region)
	if w == nil || r == nil || w.closed || r.closed || w.d != q.d || r.d != q.d {
		return 0, q.misuse(q, syscall.EINVAL, "Bind of a window or region that is closed or another device's")
	}
	if q.d.a.RefusesBinds {
		return 0, syscall.EINVAL
	}
	if int64(len(mem)) > q.d.a.MaxBind {
		return 0, q.misuse(q, syscall.EOPNOTSUPP, "Bind of more bytes than a window can span")
	}
	if err := q.admitSend(); err != nil {
		return 0, err
	}
	req := q.enqueue(&verbs.Send{ID: id, Op: opBind})
	switch {
	case w.qp != nil:
		q.refuse(req, verbs.WindowBindError, "Bind of a window that is already bound")
	case within(r.mem, addressOf(mem), uint64(len(mem))) == nil:
		q.refuse(req, verbs.WindowBindError, "Bind beyond the bounds of its region")
	case r.access&verbs.WindowBind == 0, access&verbs.RemoteWrite != 0 && r.access&verbs.LocalWrite == 0:
		q.refuse(req, verbs.WindowBindError, "Bind over a region without the rights for it")
	default:
		req.window = w
		w.qp, w.region, w.mem, w.access = q, r, mem, access
		if q.d.a.IgnoresBounds {
			w.mem = r.mem
		}
		q.windows++
		r.windows++
	}
	q.start(req)
	return w.key | remoteBit, nil
}

// activate runs the memory window's bind request.
func (w *window) activate() verbs.Status {
	if w.closed {
		w.f.violate(w, "closed under a posted bind")
		return verbs.WindowBindError
	}
	w.valid = true
	return verbs.Success
}

func (w *window) Close() error {
	w.f.mu.Lock()
	defer w.f.unlock()
	if err := w.usable(w, "Close"); err != nil {
		return err
	}
	w.closed = true
	if w.qp != nil {
		w.qp.windows--
		w.region.windows--
	}
	w.d.a.keys.remove(w.key)
	w.d.children--
	w.d.a.host.live.Windows--
	return w.d.teardownError()
}
