package rig

import (
	"runtime"
	"strings"

	"github.com/verbline/verbline/internal/verbs"
)

// A watchedDriver lets a bubble see and hold up a process's completion queues.
type watchedDriver struct {
	verbs.Driver
	bubble *Bubble
	gate   *Gate
}

func (d *watchedDriver) Open(name string) (verbs.Device, error) {
	device, err := d.Driver.Open(name)
	return watchedDevice{device, d}, err
}

func (d *watchedDriver) OpenCM() (verbs.CM, error) {
	cm, err := d.Driver.OpenCM()
	if err != nil {
		return nil, err
	}
	return watchedCM{cm, d.gate}, nil
}

// A watchedCM keeps a paused process from answering connection requests.
type watchedCM struct {
	verbs.CM
	gate *Gate
}

func (c watchedCM) NextEvent() (verbs.CMEvent, error) {
	event, err := c.CM.NextEvent()
	if err == nil && event.Type == verbs.CMConnectRequest {
		c.gate.pass()
	}
	return event, err
}

type watchedDevice struct {
	verbs.Device
	driver *watchedDriver
}

func (d watchedDevice) NewCQ(depth int, tag uint64) (verbs.CQ, error) {
	cq, err := d.Device.NewCQ(depth, tag)
	if err != nil {
		return nil, err
	}
	return watchedCQ{cq, d.driver.bubble, d.driver.gate}, nil
}

func (d watchedDevice) NewQP(cq verbs.CQ, caps verbs.QPCaps, tag uint64) (verbs.QP, error) {
	return d.Device.NewQP(cq.(watchedCQ).CQ, caps, tag)
}

type watchedCQ struct {
	verbs.CQ
	bubble *Bubble
	gate   *Gate
}

// Poll does not stop at the gate, because it may be called with a mutex held. A
// goroutine that waited for that mutex would stop a virtual clock.
func (c watchedCQ) Poll(out []verbs.Completion) (int, error) {
	if clock := c.bubble.Clock; clock.real && !clock.HasSpun() && isSpinning() {
		clock.spun.Store(true)
	}
	n, err := c.CQ.Poll(out)
	c.bubble.trigger.Load().count(n)
	return n, err
}

func (c watchedCQ) Wait(out []verbs.Completion) (int, error) {
	defer c.gate.pass()
	n, err := c.CQ.Wait(out)
	c.bubble.trigger.Load().count(n)
	return n, err
}

// isSpinning reports whether package spin is among the callers. The library also
// polls without spinning, so a count of polls would not tell.
func isSpinning() bool {
	var callers [32]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(0, callers[:])])
	for {
		frame, more := frames.Next()
		if strings.Contains(frame.Function, "/internal/spin.") {
			return true
		}
		if !more {
			return false
		}
	}
}
