package handshake

import (
	"errors"
	"io/fs"
	"net/netip"
	"slices"
	"syscall"

	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

const (
	fullMember  = 0x8000 // This bit of a partition key is no part of the partition's number.
	defaultPKey = 0xffff // RoCE has no other.
)

// localSites lists the ports that can connect by hand. Only the first call waits for
// the devices: the Host keeps the answer, and refreshes it in the background.
func (s *Side) localSites() []rdma.LocalSite {
	// Whatever is wrong with the ports, Unable or the listener reports it.
	sites, _ := s.Host.Sites(s.Options.Selector, s.ByHand)
	for i := range sites {
		if !sites[i].Ethernet {
			sites[i].ServiceLevel = s.ServiceLevel
		}
	}
	return slices.DeleteFunc(sites, func(site rdma.LocalSite) bool {
		return !s.allows(site.GID) || len(s.inPartition(site.Site).PKeys) == 0
	})
}

// inPartition returns site with only the keys that the settings allow.
func (s *Side) inPartition(site rdma.Site) rdma.Site {
	if s.Partition != 0 && !site.Ethernet {
		site.PKeys = slices.DeleteFunc(slices.Clone(site.PKeys), func(key uint16) bool { return key|fullMember != s.Partition|fullMember })
	}
	return site
}

// roceSites lists the RoCE ports that have an address. It asks the devices each time, so it
// is only for a connection that rdma_cm cannot make.
func (s *Side) roceSites() []rdma.LocalSite {
	sites, _ := s.Host.Sites(s.Options.Selector, true)
	return slices.DeleteFunc(sites, func(site rdma.LocalSite) bool {
		return !site.Ethernet || site.GID.IsLinkLocalUnicast() || !s.allows(site.GID)
	})
}

// sitesWithoutCM returns the RoCE ports to offer when rdma_cm listens nowhere, because of cause.
// It finds no device for the address of a virtual function whose GUID is 0, which looks the
// same as a port with no address. That is far more common, so finding none is remembered.
func (s *Side) sitesWithoutCM(cause error) []rdma.LocalSite {
	switch {
	case s.ByHand:
		return nil
	case lacksCM(cause):
		return s.roceSites()
	case !errors.Is(cause, rdma.ErrNoAddress) || s.noAddress.Get(struct{}{}) != nil:
		return nil
	}
	sites := s.roceSites()
	if len(sites) == 0 {
		s.noAddress.Put(struct{}{}, Classify(cause))
	}
	return sites
}

// lacksCM reports whether err means that this process cannot use rdma_cm at all.
func lacksCM(err error) bool {
	var op *rdma.OpError
	var errno syscall.Errno
	shortage := errors.As(err, &errno) && (errno.Temporary() || errno == syscall.ENFILE || errno == syscall.ENOMEM)
	return errors.Is(err, rdma.ErrNoLibrary) || errors.Is(err, fs.ErrPermission) ||
		errors.As(err, &op) && op.Op == "open rdma_cm" && !shortage
}

// siteAt returns the site that an endpoint has, if it is on RoCE.
func siteAt(e wire.Endpoint) rdma.Site {
	return rdma.Site{GID: netip.AddrFrom16(e.Addr.Addr().As16()), Ethernet: true, MTU: e.MTU, PKeys: []uint16{defaultPKey}}
}
