package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"slices"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/doctor"
	"github.com/verbline/verbline/rdma"
)

const doctorSynopsis = `Usage: verbline doctor [FLAG...] [HOST:PORT]

Checks that RDMA works on this host, and says how to fix what does not. With an
address it also tests the path to a peer that runs 'verbline pingpong --listen'.
The exit status is 0 only if RDMA works.
`

func doctorCommand() command {
	return command{"doctor", "find out whether RDMA works, and how to fix it", runDoctor}
}

func runDoctor(args []string, stdout, _ io.Writer) error {
	var config conn.Config
	var asJSON bool
	f := newFlagSet(doctorSynopsis)
	f.heading("Flags:")
	f.add("--device NAME[:PORT],...", "check only these devices (all of them)", func(s string) error {
		config.Device = s
		_, err := rdma.ParseSelector(s)
		return err
	})
	f.add("--max-pinned SIZE", "the most memory to pin (follows the locked-memory limit)", byteCount(&config.MaxPinned))
	f.add("--traffic-class N", "RoCE's traffic class, 0 to 255", number(&config.TrafficClass, 0, math.MaxUint8))
	f.add("--shared-memory", "warn if shared memory does not work", boolean(&config.SharedMemory))
	f.add("--json", "print the report as one object", boolean(&asJSON))
	addresses, err := f.parse(args, stdout)
	if err != nil {
		return err
	}
	peer, err := doctorPeer(addresses)
	if err != nil {
		return usageError{err}
	}

	report := doctor.Run(context.Background(), config, peer)
	if asJSON {
		encoder := json.NewEncoder(stdout)
		encoder.SetEscapeHTML(false)
		err = encoder.Encode(report)
	} else {
		_, err = fmt.Fprint(stdout, report)
	}
	if err != nil || report.OK {
		return err
	}
	if i := slices.IndexFunc(report.Findings, func(f doctor.Finding) bool { return f.Status == doctor.Failed }); i >= 0 {
		return fmt.Errorf("the check %s failed: %s", report.Findings[i].Check, report.Findings[i].Cause)
	}
	return errors.New("RDMA does not work")
}

func doctorPeer(addresses []string) (string, error) {
	switch len(addresses) {
	case 0:
		return "", nil
	case 1:
		if _, _, err := net.SplitHostPort(addresses[0]); err != nil {
			return "", fmt.Errorf("%q is not an address: use HOST:PORT, such as node1:18515", addresses[0])
		}
		return addresses[0], nil
	}
	return "", errors.New("give at most one address")
}
