package simdev

import (
	"fmt"
	"slices"
	"sync"
	"syscall"

	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/verbs"
)

type cm struct {
	handle
	host   *Host
	ids    int
	events fifo.Queue[cmEvent]
	ready  sync.Cond
}

type cmEvent struct {
	verbs.CMEvent
	about *id // For a connection request, this is the new id.
}

// OpenCM implements [verbs.Driver].
func (h *Host) OpenCM() (verbs.CM, error) {
	h.f.mu.Lock()
	defer h.f.unlock()
	if err := h.faults.check(callOpenCM, syscall.EMFILE); err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(h.adapters, func(a *adapter) bool { return !a.removed }) {
		return nil, syscall.ENODEV
	}
	c := &cm{handle: handle{f: h.f}, host: h}
	c.ready.L = &h.f.mu
	h.live.CMs++
	return c, nil
}

func (c *cm) String() string { return c.host.String() + " CM" }

func (c *cm) NewID() (verbs.CMID, error) {
	c.f.mu.Lock()
	defer c.f.unlock()
	if err := c.usable(c, "NewID"); err != nil {
		return nil, err
	}
	if err := c.host.faults.check(callNewID, syscall.ENOMEM); err != nil {
		return nil, err
	}
	i := c.newID()
	c.handOut(i)
	return i, nil
}

func (c *cm) newID() *id { return &id{handle: handle{f: c.f}, cm: c, tag: c.f.nextSerial()} }

// handOut makes i the caller's to close.
func (c *cm) handOut(i *id) {
	i.owned = true
	c.ids++
	c.host.live.IDs++
}

func (c *cm) add(e verbs.CMEvent, about *id) {
	c.events.Push(cmEvent{e, about})
	c.ready.Broadcast()
}

func (c *cm) NextEvent() (verbs.CMEvent, error) {
	c.f.mu.Lock()
	defer c.f.unlock()
	for c.events.Len() == 0 && !c.closed {
		c.ready.Wait()
	}
	if c.closed {
		return verbs.CMEvent{}, verbs.ErrClosed
	}
	if err := c.host.faults.check(callNextCMEvent, syscall.EIO); err != nil {
		return verbs.CMEvent{}, err
	}
	e := c.events.Pop()
	if e.Type == verbs.CMConnectRequest {
		c.handOut(e.about)
		e.about.listener.room++
	}
	return e.CMEvent, nil
}

// dropRequests turns away a listener's requests that nobody has seen.
func (c *cm) dropRequests(listener *id) {
	for range c.events.Len() {
		e := c.events.Pop()
		if e.about.owned || e.about.listener != listener {
			c.events.Push(e)
		} else {
			e.about.destroy()
		}
	}
}

// Rescan has nothing to do, as nothing here holds on to a removed device.
func (c *cm) Rescan() {
	c.f.mu.Lock()
	defer c.f.unlock()
	_ = c.usable(c, "Rescan") // Rescan returns no error, so only the violation is recorded.
}

// Revive has nothing to do, as a simulated process keeps its credentials.
func (*cm) Revive() error { return nil }

func (c *cm) Close() error {
	c.f.mu.Lock()
	defer c.f.unlock()
	if err := c.usable(c, "Close"); err != nil {
		return err
	}
	if c.ids > 0 {
		c.f.violate(c, fmt.Sprintf("closed with %d live ids", c.ids))
	}
	c.closed = true
	c.ready.Broadcast()
	c.host.live.CMs--
	return nil
}
