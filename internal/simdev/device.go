package simdev

import (
	"fmt"
	"slices"
	"sync"
	"syscall"

	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/verbs"
)

// A handle is what every object that can be closed has in common.
type handle struct {
	f      *Fabric
	closed bool
}

// usable fails for an object that was closed.
func (h *handle) usable(who fmt.Stringer, method string) error {
	if !h.closed {
		return nil
	}
	return h.misuse(who, syscall.EBADF, method+" after Close")
}

// misuse records a violation and returns the errno that hardware would give.
func (h *handle) misuse(who fmt.Stringer, errno syscall.Errno, what string) error {
	h.f.violate(who, what)
	return errno
}

// A device is an open context with its protection domain.
type device struct {
	handle
	a        *adapter
	removed  bool
	children int
	events   fifo.Queue[verbs.Event]
	ready    sync.Cond

	doorbellBytes int
}

// Open implements [verbs.Driver].
func (h *Host) Open(name string) (verbs.Device, error) {
	h.f.mu.Lock()
	defer h.f.unlock()
	if err := h.faults.check(callOpen, syscall.ENOMEM); err != nil {
		return nil, err
	}
	a := h.find(name)
	if a == nil || a.removed {
		return nil, syscall.ENODEV
	}
	d := &device{handle: handle{f: h.f}, a: a}
	d.ready.L = &h.f.mu
	a.devices = append(a.devices, d)
	h.live.Devices++
	return d, nil
}

func (d *device) String() string { return d.a.String() }

// begin starts a call that needs the device to be there.
func (d *device) begin(c call, usualErrno syscall.Errno) error {
	if err := d.usable(d, c.String()); err != nil {
		return err
	}
	if err := d.a.host.faults.check(c, usualErrno); err != nil {
		return err
	}
	if d.removed {
		return syscall.EIO
	}
	return nil
}

// teardownError is the result of a destroy call, which frees its object anyway.
func (d *device) teardownError() error {
	if d.removed && d.a.RemovalIsFatal {
		return syscall.EIO
	}
	return nil
}

func (d *device) Attr() (verbs.DeviceAttr, error) {
	d.f.mu.Lock()
	defer d.f.unlock()
	if err := d.begin(callAttr, syscall.EIO); err != nil {
		return verbs.DeviceAttr{}, err
	}
	a := d.a
	return verbs.DeviceAttr{
		IWARP: a.IWARP, Ports: 1, MaxQPWR: a.MaxQPWR, MaxCQE: a.MaxCQE,
		MaxReadsIn: a.MaxReadsIn, MaxReadsOut: a.MaxReadsOut, Type2Windows: a.Windows || a.ClaimsWindows,
		MaxRegion: a.MaxRegion, MaxBind: a.MaxBind, WindowsUnbounded: a.IgnoresBounds,
	}, nil
}

func (d *device) Port(num uint8) (verbs.PortAttr, error) {
	d.f.mu.Lock()
	defer d.f.unlock()
	if err := d.begin(callPort, syscall.EIO); err != nil {
		return verbs.PortAttr{}, err
	}
	if num != onlyPort {
		return verbs.PortAttr{}, syscall.EINVAL
	}
	a := d.a
	attr := verbs.PortAttr{
		State: a.state, Ethernet: !a.InfiniBand, GRHRequired: a.roce() || a.GRHRequired,
		MTU: a.MTU, MaxMessage: a.MaxMessage, GIDs: gidTableLen, PKeys: len(a.PKeys),
	}
	switch {
	case a.IWARP:
		attr.LID = 1 // irdma reports one too, so a LID is no proof of InfiniBand.
	case a.InfiniBand && a.state >= verbs.PortArmed:
		attr.LID = a.lid
	}
	return attr, nil
}

func (d *device) GID(port uint8, index int) (verbs.GIDEntry, error) {
	d.f.mu.Lock()
	defer d.f.unlock()
	if err := d.begin(callGID, syscall.EINVAL); err != nil {
		return verbs.GIDEntry{}, err
	}
	if port != onlyPort || index < 0 || index >= gidTableLen {
		return verbs.GIDEntry{}, syscall.EINVAL
	}
	entry, ok := d.a.gid(index)
	if !ok {
		return entry, syscall.ENODATA
	}
	return entry, nil
}

func (d *device) PKey(port uint8, index int) (uint16, error) {
	d.f.mu.Lock()
	defer d.f.unlock()
	if err := d.begin(callPKey, syscall.EINVAL); err != nil {
		return 0, err
	}
	if port != onlyPort || index < 0 || index >= len(d.a.PKeys) {
		return 0, syscall.EINVAL
	}
	return d.a.PKeys[index], nil
}

func (d *device) raise(t verbs.EventType, tag uint64) {
	d.events.Push(verbs.Event{Type: t, Tag: tag})
	d.ready.Broadcast()
}

func (d *device) NextEvent() (verbs.Event, error) {
	d.f.mu.Lock()
	defer d.f.unlock()
	for d.events.Len() == 0 && !d.closed {
		d.ready.Wait()
	}
	if d.closed {
		return verbs.Event{}, verbs.ErrClosed
	}
	if err := d.a.host.faults.check(callNextEvent, syscall.EIO); err != nil {
		return verbs.Event{}, err
	}
	return d.events.Pop(), nil
}

func (d *device) Close() error {
	d.f.mu.Lock()
	defer d.f.unlock()
	if err := d.usable(d, "Close"); err != nil {
		return err
	}
	d.closed = true
	d.ready.Broadcast()
	d.a.devices = slices.DeleteFunc(d.a.devices, func(o *device) bool { return o == d })
	d.a.host.live.Devices--
	if d.children > 0 {
		return d.misuse(d, syscall.EBUSY, fmt.Sprintf("device closed with %d live children", d.children))
	}
	return d.teardownError()
}
